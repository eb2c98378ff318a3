/* Inner product. A layer has three kinds of dimension, and each of its tensors has two of them:
 *
 *                  batch   outputs   inputs
 *     src            x                 x
 *     weights                 x        x
 *     dst            x        x
 *
 * Each pass writes one tensor, by summing the product of the other two over the kind that it lacks.
 * So all three are the same contraction, and none needs a transposed copy. */
#ifndef DNL_OPS_INNER_PRODUCT_H
#define DNL_OPS_INNER_PRODUCT_H

#include "backward.h"
#include "matmul.h"

typedef struct dnl_layer {
    dnl_tensor src, weights, dst; /* with explicit strides */
} dnl_layer;

/* Sees weights of shape [outputs, C * H * W] as [outputs, C, H, W]. */
DNL_COLD static dnl_tensor dnl_unflattened(const dnl_tensor *weights, const dnl_tensor *src)
{
    dnl_tensor view = *weights;
    int64_t stride = weights->shape[1] > 1 ? weights->strides[1] : 0;
    view.rank = src->rank;
    for (int i = src->rank - 1; i >= 1; i--) {
        view.shape[i] = src->shape[i];
        view.strides[i] = stride;
        stride *= src->shape[i];
    }
    return view;
}

DNL_COLD static bool dnl_check_layer(dnl_setup *s, const dnl_inner_product_desc *desc,
                                     dnl_layer *layer)
{
    const dnl_tensor *src = &desc->src, *weights = &desc->weights;
    if (!dnl_check_matrix(s, src, "src") || !dnl_check_matrix(s, weights, "weights"))
        return false;
    dnl_tensor features = *src;
    features.shape[0] = 1;
    if (weights->rank == 2 && weights->shape[1] != dnl_elements(&features))
        return DNL_REFUSE(s, "src has %lld features, weights expect %lld",
                          (long long)dnl_elements(&features), (long long)weights->shape[1]);
    features.shape[0] = weights->shape[0];
    if (weights->rank > 2 && !dnl_same_shape(weights, &features))
        return DNL_REFUSE(s, "src has shape %s, which does not suit weights of shape %s",
                          dnl_shape_text(src).text, dnl_shape_text(weights).text);

    layer->src = dnl_explicit(*src);
    layer->weights = dnl_explicit(*weights);
    dnl_tensor result = DNL_TENSOR(dnl_default_dst_type(src->type, &desc->quantization),
                                   src->shape[0], weights->shape[0]);
    return dnl_infer_output(s, &desc->dst, &result, "dst", &layer->dst);
}

/* The dimensions of the tensor that the pass writes, and then those that it sums over. */
DNL_COLD static void dnl_layer_space(const dnl_layer *layer, dnl_pass pass, bool dynamic,
                                     dnl_space *space)
{
    enum { BATCH, OUTPUTS, INPUTS };
    /* clang-format off */
    static const struct { int order[3], src, weights, dst; } passes[] = {
        {{BATCH, OUTPUTS, INPUTS}, DNL_SLOT_A,   DNL_SLOT_B,   DNL_SLOT_DST},
        {{BATCH, INPUTS, OUTPUTS}, DNL_SLOT_DST, DNL_SLOT_B,   DNL_SLOT_A},
        {{OUTPUTS, INPUTS, BATCH}, DNL_SLOT_B,   DNL_SLOT_DST, DNL_SLOT_A},
    };
    /* clang-format on */
    const dnl_tensor *src = &layer->src, *dst = &layer->dst;
    dnl_tensor weights =
        layer->weights.rank == 2 ? dnl_unflattened(&layer->weights, src) : layer->weights;
    space->rank = 0;
    for (int place = 0; place < 3; place++) {
        int kind = passes[pass].order[place];
        for (int i = kind == INPUTS; i < (kind == INPUTS ? src->rank : 1); i++) {
            dnl_dim *dim =
                dnl_add_dim(space, kind == OUTPUTS ? weights.shape[0] : src->shape[i], place == 2);
            dim->dynamic = dynamic && kind == BATCH;
            dim->stride[passes[pass].src] = kind == OUTPUTS ? 0 : dnl_byte_stride(src, i);
            dim->stride[passes[pass].weights] = kind == BATCH ? 0 : dnl_byte_stride(&weights, i);
            dim->stride[passes[pass].dst] = kind == INPUTS ? 0 : dnl_byte_stride(dst, kind);
        }
    }
}

static bool dnl_layer_forward(dnl_setup *s, const dnl_inner_product_desc *desc,
                              const dnl_layer *layer, dnl_space *space)
{
    dnl_forward forward = {&desc->src, &desc->weights, &desc->bias, desc->post,
                           &desc->quantization};
    dnl_route route;
    dnl_output out;
    if (!dnl_add_forward(s, &forward, &layer->dst, &route, &out) ||
        !dnl_check_matrix_quantization(s, &out))
        return false;
    dnl_add_product(s, space, 2, route, &out);
    return true;
}

/* diff_bias is the sum of diff_dst over the batch. */
DNL_COLD static bool dnl_add_bias_gradient(dnl_setup *s, const dnl_inner_product_desc *desc,
                                           const dnl_layer *layer, dnl_route route,
                                           const dnl_output *weights_out)
{
    const dnl_tensor *bias = &desc->bias, *dst = &layer->dst;
    if (!dnl_add_bias_gradient_slot(s, bias, &route.dst))
        return false;
    if (route.dst == DNL_NO_SLOT)
        return true;
    if (!dnl_check_broadcast(s, bias, "bias", dst))
        return false;
    route.b = route.a;

    dnl_space space;
    dnl_start_space(&space, dst);
    dnl_attach(&space, 2, DNL_SLOT_B, dst);
    dnl_attach(&space, 2, DNL_SLOT_DST, &s->operands[route.dst].tensor);
    for (int i = 0; i < 2; i++)
        space.dim[i].reduced = i + bias->rank < 2 || bias->shape[i + bias->rank - 2] == 1;
    space.dim[0].dynamic = desc->dynamic;
    dnl_output out = dnl_bias_gradient_output(weights_out, bias->type);
    dnl_add_summation(s, &space, route, &out);
    return true;
}

/* The post-ops' operands beside flattened weights are flattened too. */
DNL_COLD static void dnl_unflatten_operands(dnl_setup *s, const dnl_layer *layer)
{
    for (int slot = DNL_SLOT_FREE; slot < s->op->slots; slot++) {
        dnl_tensor *held = &s->operands[slot].held, matrix = layer->weights;
        if (!s->operands[slot].elementwise)
            continue;
        matrix.type = held->type;
        for (int i = 0; i < 2; i++)
            matrix.strides[i] =
                dnl_byte_stride(held, i + held->rank - 2) / dnl_type_size(held->type);
        *held = dnl_unflattened(&matrix, &layer->src);
    }
}

DNL_COLD static bool dnl_layer_backward(dnl_setup *s, const dnl_inner_product_desc *desc,
                                        const dnl_layer *layer, dnl_space *space)
{
    dnl_backward backward = {desc->pass,  &layer->src, &layer->weights,
                             &layer->dst, desc->post,  &desc->quantization};
    dnl_route route;
    dnl_output out;
    if (!dnl_add_backward(s, &backward, &route, &out))
        return false;
    bool of_weights = desc->pass == DNL_BACKWARD_WEIGHTS;
    if (of_weights && layer->weights.rank == 2)
        dnl_unflatten_operands(s, layer);
    dnl_add_product(s, space, layer->src.rank, route, &out);
    return !of_weights || dnl_add_bias_gradient(s, desc, layer, route, &out);
}

DNL_COLD static bool dnl_inner_product_recipe(dnl_setup *s, const void *descriptor)
{
    const dnl_inner_product_desc *desc = (const dnl_inner_product_desc *)descriptor;
    dnl_layer layer;
    if (!dnl_check_pass(s, &desc->pass) || !dnl_check_layer(s, desc, &layer))
        return false;
    if (desc->dynamic)
        s->op->max_batch = layer.src.shape[0];
    dnl_space space;
    dnl_layer_space(&layer, desc->pass, desc->dynamic, &space);
    return desc->pass == DNL_FORWARD ? dnl_layer_forward(s, desc, &layer, &space)
                                     : dnl_layer_backward(s, desc, &layer, &space);
}

DNNL_LITE_API dnl_op *dnl_inner_product(const dnl_inner_product_desc *desc, dnl_error *error)
{
    return dnl_create("inner product", dnl_inner_product_recipe, desc, desc ? &desc->options : NULL,
                      error);
}

#endif
