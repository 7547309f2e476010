"""The layer of `--example`, and a request to it. Both are also the examples in /docs."""

NAME = "example"

# [[1, 2, 3, 4,  0,  0,  0,  0],
#  [0, 0, 0, 0, -1, -2, -3, -4],
#  [5, 5, 5, 5,  1,  1,  1,  1]] / 2
STATE = {
    "serialization_version": 2,
    "bias": [0.5, 0.0, -1.0],
    "out_features_block_size": 1,
    "in_features_block_size": 4,
    "weight_scales": [0.5],
    "weight_zero_points": [0],
    "per_tensor": True,
    "row_block_indices": [0, 1, 2, 4],
    "col_block_indices": [0, 1, 0, 1],
    "weight_values": [129, 130, 131, 132, 127, 126, 125, 124, *[133] * 4, *[129] * 4],
    "out_features": 3,
    "in_features": 8,
}

REQUEST = {
    "inputs": [
        {"name": "input", "datatype": "UINT8", "shape": [1, 8], "data": [1, 2, 3, 4, 5, 6, 7, 8]}
    ],
    "parameters": {
        "input_scale": 1.0,
        "input_zero_point": 0,
        "output_scale": 0.5,
        "output_zero_point": 128,
    },
}
