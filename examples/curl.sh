#!/bin/sh
# Upload a layer, run it and delete it, with nothing but curl. Start `sparse8 serve` first.
set -eu
model="${SPARSE8_URL:-http://127.0.0.1:8000}/v2/models/curl-example"

call() {
    curl --silent --show-error --fail-with-body \
        --header "Authorization: Bearer ${SPARSE8_API_KEY:-}" "$@"
    echo
}

# A 2x8 matrix in 1x4 blocks, two of the four present. Each stored byte is the weight + 128.
#     1  2  3  4  .  .  .  .
#     .  .  .  . -1 -2 -3 -4
call --request PUT "$model" --data '{
  "serialization_version": 2,
  "out_features": 2, "in_features": 8,
  "out_features_block_size": 1, "in_features_block_size": 4,
  "row_block_indices": [0, 1, 2],
  "col_block_indices": [0, 1],
  "weight_values": [129, 130, 131, 132, 127, 126, 125, 124],
  "per_tensor": true, "weight_scales": [0.5], "weight_zero_points": [0],
  "bias": [1.0, 0.0]
}'

# 0.5 * (1 + 4 + 9 + 16) + 1 = 16, and 0.5 * -(5 + 12 + 21 + 32) = -35.
call "$model/infer" --data '{
  "inputs": [{"name": "input", "datatype": "UINT8", "shape": [1, 8], "data": [1, 2, 3, 4, 5, 6, 7, 8]}],
  "parameters": {"input_scale": 1.0, "input_zero_point": 0}
}'

call --request DELETE "$model"
