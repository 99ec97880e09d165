"""Why no axis goes through the primitives that have no rule. Reports quote these reasons.

`tests/test_primitives.py` fails for a primitive of JAX's that has neither a rule nor a reason.
"""

_NAMES_BY_REASON = {
    "it exchanges values between devices": """
        all_gather_done all_gather_invariant all_gather_reduced all_gather_reduced_start
        all_gather_start all_to_all_done all_to_all_start pbroadcast pbroadcast_done
        pbroadcast_dynamic pbroadcast_start pmax_scatter pmin_scatter ppermute_done
        ppermute_start precv psend psum_done psum_invariant_start psum_start pxor ragged_all_to_all
        reduce_scatter_done reduce_scatter_start unreduced_pmax unreduced_pmin
        unreduced_psum unreduced_psum_start unreduced_reduce_scatter unreduced_reduce_scatter_start
        pmax pmin""",
    "it says how a whole array is laid out or shared": """
        custom_partitioning inspect_sharding jit layout_constraint preduced reduced_vary_cast
        reduced_vary_cast_p relayout shard_map vary_unreduced_cast vary_unreduced_cast_p
        with_memory_space_constraint""",
    "it has an effect, or works on a reference": """
        accum_grad_in_ref addupdate after_all box_get box_set broadcast_to check create_linear
        create_token dce_sink debug_callback debug_print empty_ref free_ref freeze get io_callback
        log_extend log_read new_box new_log new_ref pin run_state swap unpin""",
    "it runs code that jaxckpt cannot read": """
        call_exported call_hi_primitive call_hi_primitive_linearized composite core_map cudnn_fusion
        custom_vmap_call dot_product_attention_bwd dot_product_attention_bwd_wrapper
        dot_product_attention_fp8_bwd dot_product_attention_fp8_bwd_wrapper
        dot_product_attention_fp8_fwd dot_product_attention_fp8_fwd_wrapper
        dot_product_attention_fwd dot_product_attention_fwd_wrapper ffi_call linear_call pallas_call
        program_order pure_callback""",
    "its numbers depend on the shape that is drawn": """
        random_gamma random_poisson raw_bits rng_bit_generator rng_uniform""",
    "it works on blocks of 8 bits or fewer, whose gradients are too coarse to sum": """
        scaled_dot scaled_matmul scaled_matmul_wrapper""",
    "its approximation may depend on the shape": "approx_top_k",
    "it has no batch dimension": "cholesky_update",
    "it reads no large array": """
        axis_index dim_as_value dimension_size empty empty2 expand_dims iota_2x32_shape
        platform_index random_clone random_seed shape_assertion""",
    "JAX uses it only while it transforms or lowers a program": """
        call closed_call select_and_scatter
        custom_jvp_call_jaxpr custom_lin eq_to eval_jaxpr from_edtype le_to lt_to
        philox2x32 philox4x32 random_gamma_grad remat_opt stage threefry2x32 threefry4x32 tie
        to_edtype unreachable zeros_like""",
}
REASONS = {name: reason for reason, names in _NAMES_BY_REASON.items() for name in names.split()}
