/* Everything between a sum and dst as one lane program: zero points, scales, bias, post-ops and the
 * final conversion. */
#ifndef DNL_OPS_OUTPUT_H
#define DNL_OPS_OUTPUT_H

#include "../lanes/apply.h"
#include "../lanes/convert.h"
#include "operands.h"

static dnl_place dnl_output_place(const dnl_output *out, int slot, dnl_type type)
{
    dnl_place place = {slot, type, out->step ? out->step * out->along->stride[slot] : 0};
    return place;
}

static dnl_value dnl_load_operand(dnl_program *p, const dnl_output *out, int slot)
{
    return dnl_lane_load(p, dnl_output_place(out, slot, out->setup->operands[slot].held.type));
}

static dnl_value dnl_load_real(dnl_program *p, const dnl_output *out, int slot)
{
    return dnl_lane_widen(p, out->setup->operands[slot].held.type, dnl_load_operand(p, out, slot));
}

static dnl_value dnl_with_operand(dnl_program *p, const dnl_output *out, dnl_lane_op op,
                                  dnl_value x, int slot)
{
    return slot ? dnl_lane_binary(p, op, x, dnl_load_real(p, out, slot)) : x;
}

/* From the sum of (a + shift) * b to that of (a - za) * (b - zb), which is less by
 *
 *     (za + shift) * sum(b)  +  zb * (sum(a) - depth * za) */
DNL_COLD static dnl_value dnl_remove_zero_points(dnl_program *p, const dnl_output *out, dnl_value x)
{
    if (out->weights_sums) {
        dnl_value zero = out->src_zero ? dnl_load_operand(p, out, out->src_zero) : DNL_NO_VALUE;
        if (out->src_shift) {
            dnl_value shift = dnl_lane_bits(p, (uint32_t)out->src_shift);
            zero = out->src_zero ? dnl_lane_binary(p, DNL_LANE_IADD, zero, shift) : shift;
        }
        zero = dnl_lane_binary(p, DNL_LANE_IMUL, zero, dnl_load_operand(p, out, out->weights_sums));
        x = dnl_lane_binary(p, DNL_LANE_ISUB, x, zero);
    }
    if (out->src_sums) {
        dnl_value sum = dnl_load_operand(p, out, out->src_sums);
        if (out->src_zero) {
            dnl_value depth = dnl_lane_bits(p, (uint32_t)out->depth);
            depth =
                dnl_lane_binary(p, DNL_LANE_IMUL, depth, dnl_load_operand(p, out, out->src_zero));
            sum = dnl_lane_binary(p, DNL_LANE_ISUB, sum, depth);
        }
        sum = dnl_lane_binary(p, DNL_LANE_IMUL, sum, dnl_load_operand(p, out, out->weights_zero));
        x = dnl_lane_binary(p, DNL_LANE_ISUB, x, sum);
    }
    return x;
}

/* A bias's gradient shares the post-ops of the weights', whose sum_type may be of another size. */
static dnl_type dnl_summed_type(const dnl_output *out, const dnl_post *sum)
{
    return dnl_type_size(sum->sum_type) == dnl_type_size(out->type) ? sum->sum_type : out->type;
}

static dnl_value dnl_apply_post_ops(dnl_program *p, const dnl_output *out, dnl_value x)
{
    for (int i = 0; i < DNL_MAX_POST; i++) {
        const dnl_post *post = out->post[i];
        dnl_value operand = DNL_NO_VALUE;
        if (!post)
            continue;
        if (post->kind == DNL_SUM) {
            dnl_type type = dnl_summed_type(out, post);
            dnl_value old = dnl_lane_load(p, dnl_output_place(out, DNL_SLOT_DST, type));
            operand = dnl_lane_widen(p, type, old);
        } else if (out->post_operand[i]) {
            operand = dnl_load_real(p, out, out->post_operand[i]);
        }
        x = dnl_lane_post(p, post, x, operand);
    }
    return x;
}

/* Whether anything calls for the sum as a float. If not, its bits may go straight to dst. */
DNL_COLD static bool dnl_needs_floats(const dnl_output *out)
{
    for (int i = 0; i < DNL_MAX_POST; i++)
        if (out->post[i])
            return true;
    return out->sum_type != out->type || out->src_scale || out->weights_scale || out->dst_scale ||
           (out->dst_zero && out->type != DNL_S32);
}

/* If the sums can start from the bias, saving an addition, takes it out and returns its slot. */
static int dnl_take_seed(dnl_output *out)
{
    int slot = out->bias;
    bool scaled_first = out->sum_type == DNL_F32 && (out->src_scale || out->weights_scale);
    if (!slot || out->setup->operands[slot].held.type != out->sum_type || scaled_first)
        return 0;
    out->bias = 0;
    return slot;
}

/* Appends the whole way from the sum `x` to the store. */
DNL_COLD static void dnl_write_output(dnl_program *p, const dnl_output *out, dnl_value x)
{
    bool integer_bias = out->bias && dnl_is_integer(out->setup->operands[out->bias].held.type);
    if (out->sum_type == DNL_S32)
        x = dnl_remove_zero_points(p, out, x);
    if (integer_bias)
        x = dnl_lane_binary(p, DNL_LANE_IADD, x, dnl_load_operand(p, out, out->bias));

    bool rounds = out->of_bf16 && out->type == DNL_BF16 && out->setup->backend->rounds_bf16;
    if (dnl_needs_floats(out) || (out->bias && !integer_bias)) {
        x = dnl_lane_widen(p, out->sum_type, x);
        x = dnl_with_operand(p, out, DNL_LANE_MUL, x, out->src_scale);
        x = dnl_with_operand(p, out, DNL_LANE_MUL, x, out->weights_scale);
        x = dnl_with_operand(p, out, DNL_LANE_ADD, x, integer_bias ? 0 : out->bias);
        x = dnl_apply_post_ops(p, out, x);
        x = dnl_with_operand(p, out, DNL_LANE_DIV, x, out->dst_scale);
        if (out->dst_zero)
            x = dnl_with_operand(p, out, DNL_LANE_ADD, dnl_lane_unary(p, DNL_LANE_ROUND, x),
                                 out->dst_zero);
        x = rounds ? x : dnl_lane_narrow(p, out->type, x);
    } else if (out->dst_zero) {
        x = dnl_lane_binary(p, DNL_LANE_IADD, x, dnl_load_operand(p, out, out->dst_zero));
    }
    dnl_type stored = rounds ? DNL_ROUNDED_BF16 : out->type;
    dnl_lane_store(p, dnl_output_place(out, DNL_SLOT_DST, stored), x);
}

/* The output alone, from a kernel's input. */
static dnl_program dnl_output_program(dnl_setup *s, const dnl_output *out)
{
    dnl_program program = dnl_new_program(s);
    dnl_write_output(&program, out, dnl_lane_input(&program));
    return program;
}

/* Makes the output a product kernel's epilogue, which it writes into `program`. */
static void dnl_use_output(dnl_setup *s, dnl_kernel_desc *desc, const dnl_tile *tile,
                           dnl_output out, dnl_program *program)
{
    desc->seed = tile->seeds ? dnl_take_seed(&out) : 0;
    *program = dnl_output_program(s, &out);
    desc->program = program;
    dnl_pad_constant_operands(s, desc);
}

#endif
