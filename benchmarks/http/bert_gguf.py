"""A BERT embedder with mean pooling, as a GGUF file. conda-forge's llama.cpp has no converter."""

import gguf
from transformers import AutoModel, AutoTokenizer


def write(hub_id, path):
    model = AutoModel.from_pretrained(hub_id, add_pooling_layer=False)
    config = model.config
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config.type_vocab_size)
    _add_vocabulary(writer, AutoTokenizer.from_pretrained(hub_id))

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer, tokenizer):
    pieces = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    special = set(tokenizer.all_special_tokens)

    def spelled(piece):
        """WordPiece marks the pieces that continue a word; llama.cpp marks those that start one."""
        if piece in special:
            return piece
        return piece[2:] if piece.startswith("##") else f"\N{LOWER ONE EIGHTH BLOCK}{piece}"

    writer.add_tokenizer_model("bert")
    writer.add_token_list([spelled(piece) for piece in pieces])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if piece in special else gguf.TokenType.NORMAL for piece in pieces]
    )
    writer.add_bos_token_id(tokenizer.cls_token_id)
    writer.add_sep_token_id(tokenizer.sep_token_id)
    writer.add_unk_token_id(tokenizer.unk_token_id)
    writer.add_pad_token_id(tokenizer.pad_token_id)
    writer.add_mask_token_id(tokenizer.mask_token_id)
