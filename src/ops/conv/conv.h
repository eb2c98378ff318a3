/* dnl_conv: checks a descriptor, and works out the layer's geometry. */
#ifndef DNL_OPS_CONV_CONV_H
#define DNL_OPS_CONV_CONV_H

#include "../backward.h"
#include "../create.h"
#include "passes.h"
#include "weights_pass.h"

/* Checks one of the descriptor's arrays. With a `least` of 1, all zeros mean all ones. */
DNL_COLD static bool dnl_read_spatial(dnl_setup *s, const int64_t given[3], const char *name,
                                      int count, int64_t least, int64_t values[3])
{
    bool all_zero = !given[0] && !given[1] && !given[2];
    for (int i = 0; i < 3; i++) {
        values[i] = all_zero ? least : given[i];
        if (i < count && (values[i] < least || values[i] > INT32_MAX))
            return DNL_REFUSE(s, "%s is %s, but each must be from %lld to %d", name,
                              dnl_list_text(given, count).text, (long long)least, INT32_MAX);
        if (i >= count && given[i] != 0 && given[i] != least)
            return DNL_REFUSE(s, "%s is %s, but src has %d spatial dimensions", name,
                              dnl_list_text(given, 3).text, count);
    }
    return true;
}

DNL_COLD static bool dnl_check_conv_channels(dnl_setup *s, const dnl_conv_desc *desc,
                                             dnl_conv_layer *layer)
{
    const dnl_tensor *src = &desc->src, *weights = &desc->weights;
    if (!dnl_check_tensor(src, "src", s->error) || !dnl_check_tensor(weights, "weights", s->error))
        return false;
    if (src->rank < 3 || src->rank > 5 || weights->rank != src->rank)
        return DNL_REFUSE(s, "src has rank %d and weights %d, but both must be 3, 4 or 5",
                          src->rank, weights->rank);
    long long groups = desc->groups ? desc->groups : 1, channels = src->shape[1];
    if (groups < 0 || groups > INT32_MAX)
        return DNL_REFUSE(s, "groups is %lld, but must be from 1 to %d", groups, INT32_MAX);
    if (channels % groups != 0)
        return DNL_REFUSE(s, "src has %lld channels, which %lld groups do not divide", channels,
                          groups);
    if (weights->shape[0] % groups != 0)
        return DNL_REFUSE(s, "weights have %lld %s, which %lld groups do not divide",
                          (long long)weights->shape[0], desc->transposed ? "inputs" : "outputs",
                          groups);
    if (desc->transposed ? weights->shape[0] != channels : weights->shape[1] != channels / groups)
        return DNL_REFUSE(s,
                          "weights have shape %s, but for src's %lld channels with groups = %lld, "
                          "dimension %d must be %lld",
                          dnl_shape_text(weights).text, channels, groups, !desc->transposed,
                          desc->transposed ? channels : channels / groups);
    if ((double)weights->shape[1] * (double)groups > (double)DNL_MAX_ELEMENTS)
        return DNL_REFUSE(s, "weights of shape %s in %lld groups have too many channels",
                          dnl_shape_text(weights).text, groups);
    int64_t taps = 1;
    for (int dim = 2; dim < weights->rank; dim++)
        taps *= weights->shape[dim];
    if (taps > DNL_MAX_TAPS)
        return DNL_REFUSE(s, "weights of shape %s have %lld taps; the limit is %d",
                          dnl_shape_text(weights).text, (long long)taps, DNL_MAX_TAPS);
    layer->src = dnl_explicit(*src);
    layer->weights = dnl_explicit(*weights);
    layer->groups = groups;
    return true;
}

/* The numbers that the descriptor gives for one axis. */
typedef struct dnl_axis_desc {
    long long size, taps, stride, dilation, before, after, extra;
} dnl_axis_desc;

/* Fills in an axis, and the rules for its two widths. */
DNL_COLD static bool dnl_measure_axis(dnl_setup *s, dnl_axis_desc d, int index,
                                      dnl_conv_layer *layer, dnl_axis *axis)
{
    const double limit = (double)DNL_MAX_ELEMENTS;
    if (d.taps == 0 || (double)d.taps * (double)d.dilation > limit ||
        (double)d.size * (layer->transposed ? (double)d.stride : 1) > limit)
        return DNL_REFUSE(s,
                          "weights have %lld taps along spatial dimension %d, which does not suit "
                          "a size of %lld, a stride of %lld and a dilation of %lld",
                          d.taps, index, d.size, d.stride, d.dilation);
    if (d.extra > 0 && (!layer->transposed || d.extra >= dnl_max(d.stride, d.dilation)))
        return DNL_REFUSE(s,
                          "output_padding[%d] is %lld, but needs `transposed`, and a larger stride "
                          "or dilation than %lld and %lld",
                          index, d.extra, d.stride, d.dilation);

    long long span = (d.taps - 1) * d.dilation + 1, padding = d.before + d.after;
    dnl_width_rule same = {1, 0, 1}, narrowed = {1, padding - span + d.stride, d.stride};
    dnl_width_rule widened = {d.stride, span - padding + d.extra - d.stride, 1};
    layer->wide = layer->transposed ? widened : same;
    layer->narrow = layer->transposed ? same : narrowed;
    axis->in = dnl_width_for(layer->wide, d.size);
    axis->out = dnl_width_for(layer->narrow, d.size);
    axis->taps = d.taps;
    axis->stride = d.stride;
    axis->dilation = d.dilation;
    axis->pad = d.before;
    if (!layer->transposed && axis->out == 0)
        return DNL_REFUSE(s,
                          "along spatial dimension %d the weights span %lld, but src is only %lld "
                          "with its padding",
                          index, span, d.size + padding);
    if (layer->transposed && (axis->in == 0 || axis->out == 0))
        return DNL_REFUSE(s,
                          "along spatial dimension %d a src of %lld, with weights that span %lld "
                          "and padding of %lld, leaves no output",
                          index, d.size, span, padding);
    return true;
}

DNL_COLD static bool dnl_check_conv_axes(dnl_setup *s, const dnl_conv_desc *desc,
                                         dnl_conv_layer *layer)
{
    int count = layer->src.rank - 2;
    int64_t stride[3], dilation[3], both[3], before[3], after[3], extra[3];
    if (!dnl_read_spatial(s, desc->stride, "stride", count, 1, stride) ||
        !dnl_read_spatial(s, desc->dilation, "dilation", count, 1, dilation) ||
        !dnl_read_spatial(s, desc->padding, "padding", count, 0, both) ||
        !dnl_read_spatial(s, desc->padding_begin, "padding_begin", count, 0, before) ||
        !dnl_read_spatial(s, desc->padding_end, "padding_end", count, 0, after) ||
        !dnl_read_spatial(s, desc->output_padding, "output_padding", count, 0, extra))
        return false;
    for (int axis = 0; axis < DNL_AXES; axis++) {
        int i = axis + count - DNL_AXES;
        dnl_axis unit = {1, 1, 1, 1, 1, 0, 0, 0};
        layer->axis[axis] = unit;
        if (i < 0)
            continue;
        dnl_axis_desc d = {
            layer->src.shape[2 + i], layer->weights.shape[2 + i], stride[i], dilation[i],
            both[i] + before[i],     both[i] + after[i],          extra[i]};
        layer->axis[axis].tap_stride = dnl_byte_stride(&layer->weights, 2 + i);
        if (!dnl_measure_axis(s, d, i, layer, &layer->axis[axis]))
            return false;
    }
    return true;
}

DNL_COLD static bool dnl_infer_conv_dst(dnl_setup *s, const dnl_conv_desc *desc,
                                        dnl_conv_layer *layer)
{
    const dnl_tensor *src = &layer->src;
    dnl_tensor result;
    DNL_CLEAR(result);
    result.type = dnl_default_dst_type(src->type, &desc->quantization);
    result.rank = src->rank;
    result.shape[0] = src->shape[0];
    result.shape[1] =
        layer->transposed ? layer->weights.shape[1] * layer->groups : layer->weights.shape[0];
    bool one_pixel = true;
    for (int dim = 2; dim < src->rank; dim++) {
        const dnl_axis *axis = &layer->axis[dim + DNL_AXES - src->rank];
        result.shape[dim] = layer->transposed ? axis->in : axis->out;
        one_pixel &= src->shape[dim] <= 1;
    }
    if (src->strides[1] == 1 && (!one_pixel || src->strides[src->rank - 1] > 1))
        result = dnl_channels_last(result);
    return dnl_infer_output(s, &desc->dst, &result, "dst", &layer->dst);
}

/* Reshapes a tensor of one number, or of one for each of `channels`, so that it broadcasts
 * to dst. */
DNL_COLD static bool dnl_spread_over_channels(dnl_setup *s, dnl_tensor *t, const char *name,
                                              int64_t channels, int rank)
{
    if (!dnl_is_given(t))
        return true;
    if (!dnl_check_tensor(t, name, s->error))
        return false;
    if (dnl_elements(t) != 1 && (t->rank != 1 || t->shape[0] != channels))
        return DNL_REFUSE(s, "%s has shape %s, but must have shape [%lld]", name,
                          dnl_shape_text(t).text, (long long)channels);
    t->shape[0] = dnl_elements(t);
    t->rank = rank - 1;
    for (int i = 1; i < t->rank; i++) {
        t->shape[i] = 1;
        t->strides[i] = 1;
    }
    t->strides[0] = t->strides[0] ? t->strides[0] : 1;
    return true;
}

DNL_COLD static bool dnl_conv_forward(dnl_setup *s, const dnl_conv_desc *desc,
                                      const dnl_conv_layer *layer)
{
    dnl_tensor bias = desc->bias;
    dnl_quantization q = desc->quantization;
    int64_t channels = layer->dst.shape[1];
    int rank = layer->dst.rank;
    if (dnl_is_given(&q.weights_zero_point))
        return DNL_REFUSE(s, "weights_zero_point is not supported: the weights must be symmetric");
    if (!dnl_spread_over_channels(s, &bias, "bias", channels, rank) ||
        !dnl_spread_over_channels(s, &q.src_scale, "src_scale", 1, rank) ||
        !dnl_spread_over_channels(s, &q.src_zero_point, "src_zero_point", 1, rank) ||
        !dnl_spread_over_channels(s, &q.weights_scale, "weights_scale", channels, rank) ||
        !dnl_spread_over_channels(s, &q.dst_scale, "dst_scale", channels, rank) ||
        !dnl_spread_over_channels(s, &q.dst_zero_point, "dst_zero_point", channels, rank))
        return false;
    if (layer->src.data)
        return DNL_REFUSE(s, "src cannot be a constant");

    dnl_forward forward = {&layer->src, &layer->weights, &bias, desc->post, &q};
    dnl_route route;
    dnl_output out;
    if (!dnl_add_forward(s, &forward, &layer->dst, &route, &out))
        return false;
    const dnl_tensor *zero = &q.src_zero_point;
    if (zero->data && !dnl_can_pad_with(dnl_read_integer(zero->data, zero->type), layer->src.type))
        return DNL_REFUSE(s, "src_zero_point is %d, which is not a value of type %s",
                          dnl_read_integer(zero->data, zero->type), dnl_type_name(layer->src.type));
    dnl_add_conv(s, layer, layer->transposed, route, out);
    return true;
}

DNL_COLD static bool dnl_conv_backward(dnl_setup *s, const dnl_conv_desc *desc,
                                       const dnl_conv_layer *layer)
{
    dnl_backward backward = {desc->pass,  &layer->src, &layer->weights,
                             &layer->dst, desc->post,  &desc->quantization};
    dnl_route route;
    dnl_output out;
    if (desc->pass == DNL_BACKWARD_WEIGHTS && layer->src.data)
        return DNL_REFUSE(s, "src cannot be a constant");
    if (!dnl_add_backward(s, &backward, &route, &out))
        return false;
    if (desc->pass == DNL_BACKWARD_DATA) {
        dnl_add_conv(s, layer, !layer->transposed, route, out);
        return true;
    }

    dnl_gradient *sums = dnl_add_weights_gradient(s, layer, route, &out);
    if (!dnl_add_bias_gradient_slot(s, &desc->bias, &route.dst))
        return false;
    if (route.dst == DNL_NO_SLOT)
        return true;
    if (desc->bias.rank != 1 || desc->bias.shape[0] != layer->dst.shape[1])
        return DNL_REFUSE(s, "bias has shape %s, but must have shape [%lld]",
                          dnl_shape_text(&desc->bias).text, (long long)layer->dst.shape[1]);
    out = dnl_bias_gradient_output(&out, desc->bias.type);
    dnl_add_conv_bias_gradient(s, layer, sums, route, &out);
    return true;
}

DNL_COLD static bool dnl_conv_recipe(dnl_setup *s, const void *descriptor)
{
    const dnl_conv_desc *desc = (const dnl_conv_desc *)descriptor;
    if (!DNL_CHECK_ENUM(desc->algorithm, "algorithm", DNL_DIRECT, s->error))
        return false;
    dnl_conv_layer layer;
    layer.transposed = desc->transposed;
    layer.direct = desc->algorithm == DNL_DIRECT;
    layer.dynamic = desc->dynamic;
    if (!dnl_check_pass(s, &desc->pass) || !dnl_check_conv_channels(s, desc, &layer) ||
        !dnl_check_conv_axes(s, desc, &layer) || !dnl_infer_conv_dst(s, desc, &layer))
        return false;

    if (desc->pass == (layer.transposed ? DNL_FORWARD : DNL_BACKWARD_DATA) &&
        dnl_count_phases(&layer) > DNL_MAX_PHASES)
        return DNL_REFUSE(
            s, "stride is %s, but in this pass the product of its entries may be at most %d",
            dnl_list_text(desc->stride, layer.src.rank - 2).text, DNL_MAX_PHASES);
    if (desc->dynamic)
        s->op->max_batch = layer.src.shape[0];
    if (desc->dynamic && layer.src.rank == 3) {
        dnl_width_rule rule = layer.transposed ? layer.wide : layer.narrow;
        s->op->max_length = layer.src.shape[2];
        s->op->min_length = dnl_div_up(dnl_max(rule.over - rule.plus, 1), rule.times);
    }
    return desc->pass == DNL_FORWARD ? dnl_conv_forward(s, desc, &layer)
                                     : dnl_conv_backward(s, desc, &layer);
}

DNNL_LITE_API dnl_op *dnl_conv(const dnl_conv_desc *desc, dnl_error *error)
{
    return dnl_create("conv", dnl_conv_recipe, desc, desc ? &desc->options : NULL, error);
}

#endif
