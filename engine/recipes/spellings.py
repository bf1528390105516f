"""What files hold besides the keys and tensors that recipes read. Keys are named without their architecture."""

KEY_SPELLINGS = {
    "rope.scale_linear": "rope.scaling.factor",  # in early files
    # Ollama's
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "norm_top_k_prob": "expert_weights_norm",
}

TENSOR_SPELLINGS = {  # Ollama's, within a layer
    "attn_post_norm.weight": "post_attention_norm.weight",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "ffn_post_norm.weight": "post_ffw_norm.weight",
    "ffn_post_norm_1.weight": "post_ffw_norm_1.weight",
    "ffn_post_norm_2.weight": "post_ffw_norm_2.weight",
    "ffn_pre_norm.weight": "ffn_norm.weight",
    "ffn_pre_norm_2.weight": "pre_ffw_norm_2.weight",
    "layer_scalar": "layer_output_scale.weight",
    "ssm_dt": "ssm_dt.bias",
}

INERT_KEYS = (
    # Sizes of tensors. A tensor that the recipe has no use for is refused by its own name.
    "vocab_size",
    "*feed_forward_length",
    "expert_count",
    "expert_used_count",
    "attention.head_dim",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    # Settings of operators that the file turns out not to have.
    "attention.layer_norm_epsilon",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    # Images and sound. For text, the time, height and width positions of a rotation's sections coincide.
    "audio.*",
    "clip.*",
    "mm.*",
    "vision.*",
    "image_token_id",
    "vision_*_token_id",
    "deepstack_mapping",
    "n_deepstack_layers",
    "mrope_sections",
    "rope.dimension_sections",
    "rope.mrope_interleaved",
    "rope.mrope_section",
)

NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {  # with any other value, the key asks for something no recipe does
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.sliding_window": (0,),
    "attn_logit_softcapping": (0,),
    "expert_gating_func": (0, 1),  # unset, softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "pooling_type": (0,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "ssm.v_head_reordered": (True,),
    "tensor_data_layout": ("reference",),
}

ROTATED_WEIGHTS = "prism.hadamard."  # keys that change what the tensors mean under an ordinary architecture name

INERT_TENSORS = (
    # The image and sound encoders and the draft head that Ollama keeps in the same file.
    "a.*",
    "mm.*",
    "model.vision_tower.*",
    "mtp.*",
    "v.*",
    "*.input_scale",  # for devices that round activations to 4 or 8 bit floats
)
