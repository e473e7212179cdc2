"""Where each built-in op is defined. `python -m tools.reference` writes this file."""

FAMILIES = {
    "graphrt.cpu.emitted.codes": "_add_codes _block_matmul _gguf_matmul _gguf_rows",
    "graphrt.cpu.emitted.epilogue": "_fused",
    "graphrt.cpu.emitted.folding": "_channels_first _channels_last _fold_norm _pack _per_channel",
    "graphrt.cpu.emitted.fused": "_attention _grow_cache _rotate_halves",
    "graphrt.cpu.emitted.slopes": "_graft _unrounded",
    "graphrt.cpu.ffi.layers": "_conv _linear",
    "graphrt.cpu.ffi.rows": (
        "_native_attention _native_avg_pool _native_global_pool _native_layer_norm _native_matmul _native_max_pool "
        "_native_rms_norm _native_softmax"
    ),
    "graphrt.kernels.classical.features": "couple_pairs find look_up squared_distances swap_labels zip_map",
    "graphrt.kernels.classical.text": (
        "count_terms full_match murmur_hash normalize_strings string_concat string_split tokenize"
    ),
    "graphrt.kernels.classical.trees": "tree_ensemble",
    "graphrt.kernels.detection.boxes": "decode_boxes encode_boxes prior_boxes yolo_boxes",
    "graphrt.kernels.detection.regions": "non_max_suppression roi_align roi_pool",
    "graphrt.kernels.detection.selection": "matrix_nms multiclass_nms pyramid_levels region_proposals",
    "graphrt.kernels.elementwise.arithmetic": (
        "add atan2 bitwise_and bitwise_or bitwise_xor clip div equal floor_div fmax fmin fmod grad_add greater "
        "greater_equal left_shift less less_equal logical_and logical_or logical_xor maximum minimum mod mul "
        "not_equal pow right_shift sub where"
    ),
    "graphrt.kernels.elementwise.cast": "as_float bitcast cast cast_like finite_limit",
    "graphrt.kernels.elementwise.unary": (
        "abs acos acosh affine asin asinh atan atanh bitwise_not ceil celu complex conj cos cosh digamma elu erf "
        "erfinv exp expm1 floor gelu hard_sigmoid hard_swish imag isfinite isinf isnan leaky_relu lgamma log log10 "
        "log1p log2 log_sigmoid logical_not mish neg prelu real reciprocal relu round rsqrt sigmoid sign silu sin "
        "sinh softplus softsign sqrt tan tanh trunc"
    ),
    "graphrt.kernels.flow.calls": "load_combine run_program run_program_grad save_combine",
    "graphrt.kernels.flow.control": "if loop scan",
    "graphrt.kernels.flow.sequence": (
        "has_value none sequence sequence_at sequence_concat sequence_erase sequence_insert sequence_length "
        "sequence_map sequence_put sequence_slice split_to_sequence unwrap"
    ),
    "graphrt.kernels.images.patches": "adaptive_pool_indices im2col",
    "graphrt.kernels.images.pictures": "decode_image",
    "graphrt.kernels.images.resize": "resize",
    "graphrt.kernels.images.sample": "affine_grid deform_conv grid_sample",
    "graphrt.kernels.layers.attention": (
        "attention extend_cache key_bias linear_attention projection_bias rotary_embedding split_heads"
    ),
    "graphrt.kernels.layers.conv": "causal_conv col2im conv conv_transpose",
    "graphrt.kernels.layers.decoding": "trace_beams viterbi",
    "graphrt.kernels.layers.linalg": "det einsum inverse matmul",
    "graphrt.kernels.layers.loss": "nll_loss",
    "graphrt.kernels.layers.norm": (
        "batch_norm channel_moments group_norm hardmax layer_norm log_softmax lp_normalize lrn rms_norm softmax "
        "standardize"
    ),
    "graphrt.kernels.layers.pool": "adaptive_pool avg_pool global_pool lp_pool max_pool max_pool_indices max_unpool",
    "graphrt.kernels.layers.rnn": "gru lstm rnn",
    "graphrt.kernels.quantized.embedding": "gather_quantized",
    "graphrt.kernels.quantized.gguf": "dequantize_gguf",
    "graphrt.kernels.quantized.packing": "dequantize_packed pack unpack",
    "graphrt.kernels.quantized.quantize": (
        "dequantize dynamic_quantize integer_conv integer_matmul quantize saturating_cast"
    ),
    "graphrt.kernels.tensors.dynamic": "nonzero unique",
    "graphrt.kernels.tensors.index": (
        "argmax argmin count_ngrams gather gather_elements gather_nd one_hot scatter_elements scatter_nd sort top_k"
    ),
    "graphrt.kernels.tensors.joins": "concat split stack unstack",
    "graphrt.kernels.tensors.random": "random_categorical random_normal random_uniform",
    "graphrt.kernels.tensors.rearrange": "depth_to_space move_axis reverse_prefix space_to_depth write_steps",
    "graphrt.kernels.tensors.reduce": (
        "cumprod cumsum logcumsumexp reduce_all reduce_any reduce_l1 reduce_l2 reduce_logsumexp reduce_max "
        "reduce_mean reduce_min reduce_prod reduce_sum"
    ),
    "graphrt.kernels.tensors.shape": (
        "as_matrix constant expand flatten identity range reshape shape size squeeze stop_gradient tile transpose "
        "unsqueeze"
    ),
    "graphrt.kernels.tensors.signal": "cosine_window dft mel_filters stft",
    "graphrt.kernels.tensors.slices": "flip pad roll set_slice slice triangle",
}
