/* The families of random convolutions. In a recipe, m is the batch, and n and k are the outputs and
 * inputs of a group. */
#ifndef TESTS_SUPPORT_CONV_FAMILIES_H
#define TESTS_SUPPORT_CONV_FAMILIES_H

#include "families.h"

/* ---- Geometry -------------------------------------------------------------------------------- */

static inline int random_channels(void)
{
    static const int few[] = {1, 1, 2, 3, 3, 4};
    return one_in(3) ? RANDOM_OF(few) : one_in(2) ? random_int(1, 20) : near_multiple(16, 4);
}

/* Padding in each of its three fields, at times wider than the kernel. */
static inline void draw_padding(recipe *r, int d)
{
    conv_settings *c = &r->conv;
    int reach = (r->kernel[d] - 1) * (int)or_one(c->dilation[d]);
    c->padding[d] = one_in(2) ? reach / 2 : one_in(2) ? 0 : random_int(0, reach + 2);
    if (one_in(4))
        (one_in(2) ? c->padding_begin : c->padding_end)[d] = random_int(1, reach + 3);
}

/* Makes the image large enough to have an output, and at times transposes the layer. */
static inline void finish_geometry(recipe *r, int transposed_one_in)
{
    conv_settings *c = &r->conv;
    c->transposed = one_in(transposed_one_in);
    c->algorithm = one_in(8) ? DNL_DIRECT : DNL_FASTEST;
    for (int d = 0; d < r->dimensions; d++) {
        int64_t stride = or_one(c->stride[d]), dilation = or_one(c->dilation[d]);
        if (c->transposed) {
            r->image[d] = (int)((r->image[d] + stride - 1) / stride);
            c->output_padding[d] = random_int(0, (int)(stride > dilation ? stride : dilation) - 1);
        }
        while (conv_dst_size(c, d, r->image[d], r->kernel[d]) == 0)
            r->image[d]++;
    }
}

/* Any window, on an image whose rows end below, at and above the width of a vector. */
static inline void draw_windows(recipe *r)
{
    static const int kernels[] = {1, 1, 2, 3, 3, 3, 4, 5, 7};
    r->dimensions = one_in(2) ? 2 : random_int(1, 3);
    bool strided = one_in(2), dilated = one_in(4), padded = !one_in(4);
    for (int d = 0; d < r->dimensions; d++) {
        bool row = d == r->dimensions - 1;
        r->kernel[d] = r->dimensions == 3 ? random_int(1, 3) : RANDOM_OF(kernels);
        r->image[d] = row && one_in(2) ? near_multiple(8, 12 / r->dimensions / r->dimensions + 2)
                                       : random_int(1, 12 / r->dimensions + 1);
        r->conv.stride[d] = strided ? random_int(1, one_in(4) ? 5 : 2) : 0;
        r->conv.dilation[d] = dilated ? random_int(1, 3) : 0;
        if (padded)
            draw_padding(r, d);
    }
    r->m = one_in(2) ? 1 : random_int(1, 3);
}

static inline void any_geometry(recipe *r)
{
    draw_windows(r);
    r->n = random_channels();
    r->k = random_channels();
    if (one_in(4)) {
        r->conv.groups = random_int(1, 4);
        r->n = (r->n + 1) / 2;
        r->k = (r->k + 1) / 2;
    }
    if (one_in(40))
        *(one_in(3) ? &r->m : one_in(2) ? &r->n : &r->k) = 0;
    finish_geometry(r, 4);
}

static inline void depthwise_geometry(recipe *r)
{
    draw_windows(r);
    r->conv.groups = random_channels() + 1;
    r->k = 1;
    r->n = one_in(3) ? random_int(2, 3) : 1;
    finish_geometry(r, 6);
}

/* An unpadded 1x1, which may be a matmul on src as it is. */
static inline void pointwise_geometry(recipe *r)
{
    bool strided = one_in(4);
    r->dimensions = random_int(1, 3);
    for (int d = 0; d < r->dimensions; d++) {
        r->kernel[d] = 1;
        r->image[d] = random_int(1, r->dimensions == 1 ? 70 : 21 / r->dimensions);
        r->conv.stride[d] = strided ? 2 : 0;
    }
    r->m = random_int(1, 3);
    r->n = random_channels();
    r->k = random_channels();
    r->conv.groups = one_in(5) ? 2 : 0;
    finish_geometry(r, 6);
}

/* Along one dimension: the long dilations of audio and segmentation, a window that is a whole patch
 * or the whole image, a stride that skips most of it, or padding that dwarfs it. */
static inline void extreme_geometry(recipe *r)
{
    conv_settings *c = &r->conv;
    r->dimensions = random_int(1, 3);
    int extreme = random_int(0, r->dimensions - 1), most = r->dimensions == 1 ? 600 : 40;
    for (int d = 0; d < r->dimensions; d++) {
        r->kernel[d] = random_int(1, 3);
        r->image[d] = random_int(1, d == extreme ? most : 4);
        c->stride[d] = c->dilation[d] = 1;
    }
    switch (random_int(0, 4)) {
    case 0: c->padding[extreme] = c->dilation[extreme] = random_int(4, most); break;
    case 1: c->stride[extreme] = r->kernel[extreme] = random_int(8, 32); break;
    case 2: r->kernel[extreme] = r->image[extreme]; break;
    case 3: c->stride[extreme] = random_int(6, 2 * most); break;
    default: c->padding_end[extreme] = c->padding_begin[extreme] = random_int(8, most); break;
    }
    r->m = random_int(1, 2);
    r->n = random_channels() / 2 + 1;
    r->k = random_channels() / 2 + 1;
    if (one_in(4)) {
        c->groups = r->k;
        r->n = r->k = 1;
    }
    finish_geometry(r, 4);
}

/* Layers that suit Winograd's method: mostly 3x3, and some of the kinds that it can extend to. */
static inline void winograd_geometry(recipe *r)
{
    int kind = random_int(0, 11);
    r->dimensions = kind == 0 || kind == 5 ? 1 : kind == 1 ? 3 : 2;
    bool dilated = kind == 4 || one_in(r->dimensions == 1 ? 2 : 8);
    for (int d = 0; d < r->dimensions; d++) {
        bool long_row = (kind == 5 || kind == 6) && d == r->dimensions - 1;
        r->kernel[d] = long_row ? random_int(4, 33 / r->dimensions) : kind == 2 ? 5 : 3;
        r->image[d] = random_int(3, r->dimensions == 1 ? 150 : r->dimensions == 2 ? 26 : 8);
        r->conv.stride[d] = kind == 3 ? 2 : 0;
        r->conv.dilation[d] = dilated ? random_int(1, 9 / r->dimensions) : 0;
        if (one_in(3))
            draw_padding(r, d);
        else
            r->conv.padding[d] = 1;
    }
    r->m = one_in(2) ? 1 : random_int(1, 3);
    r->n = one_in(2) ? near_multiple(16, 4) : random_int(12, 70);
    r->k = one_in(2) ? near_multiple(16, 4) : random_int(12, 70);
    r->conv.groups = one_in(8) ? 2 : 0;
    r->large = one_in(2);
    finish_geometry(r, 8);
}

/* Several small images share a box, and the deepest weights are taken in parts. */
static inline void small_image_geometry(recipe *r)
{
    bool deep = one_in(4);
    r->dimensions = random_int(1, 3);
    for (int d = 0; d < r->dimensions; d++) {
        r->kernel[d] = deep || one_in(2) ? 3 : random_int(1, 4);
        r->image[d] = random_int(2, r->dimensions == 3 ? 5 : 8);
        r->conv.stride[d] = one_in(4) ? 2 : 1;
        r->conv.padding[d] = random_int(0, 1);
    }
    r->m = random_int(1, deep ? 3 : 20);
    r->n = random_int(20, 100);
    r->k = deep ? random_int(2000, 5000) / (r->dimensions * r->dimensions * r->dimensions)
                : random_int(8, 48);
    r->large = true;
    finish_geometry(r, 6);
}

/* Long rows, of which a channels-last src has only the ends copied, and kernels with many taps. */
static inline void long_row_geometry(recipe *r)
{
    r->dimensions = one_in(4) ? 2 : 1;
    for (int d = 0; d < r->dimensions; d++) {
        r->kernel[d] = one_in(4) ? random_int(9, 16) : random_int(1, 5);
        r->image[d] = d == r->dimensions - 1 ? random_int(500, 1500) : random_int(1, 4);
        r->conv.stride[d] = one_in(4) ? 2 : 1;
        r->conv.dilation[d] = one_in(3) ? random_int(2, 20 / r->dimensions / r->dimensions) : 1;
        if (!one_in(3))
            draw_padding(r, d);
    }
    r->m = random_int(1, 2);
    r->n = random_int(9, 24);
    r->k = 4 * random_int(1, 3);
    if (r->dimensions == 2 || one_in(2)) {
        r->conv.groups = r->n;
        r->n = r->k = 1;
    }
    r->large = true;
    finish_geometry(r, 1000);
}

/* Windows about as large as the image, so that many of their taps meet only padding. */
static inline void padded_geometry(recipe *r)
{
    r->dimensions = random_int(1, 3);
    for (int d = 0; d < r->dimensions; d++) {
        r->kernel[d] = random_int(2, r->dimensions == 3 ? 3 : 7);
        r->conv.stride[d] = one_in(4) ? 2 : 1;
        r->conv.dilation[d] =
            r->dimensions == 1 && one_in(2) ? random_int(2, 90) : random_int(1, 2);
        int reach = (r->kernel[d] - 1) * (int)r->conv.dilation[d];
        r->image[d] = random_int(1, reach + 4);
        r->conv.padding[d] = one_in(4) ? reach + 1 : (reach + 1) / 2;
    }
    r->m = random_int(1, 5);
    r->n = random_int(8, 70);
    r->k = one_in(8) ? random_int(100, 400) : random_int(4, 40);
    r->conv.groups = one_in(6) ? 2 : 0;
    r->large = true;
    finish_geometry(r, 1000);
}

/* Strided adjoints with more images, groups or pixels than a window of the scatter holds. */
static inline void scattered_geometry(recipe *r)
{
    static const int pixels[] = {4000, 60, 14};
    bool many_images = one_in(3);
    r->dimensions = random_int(1, 3);
    for (int d = 0; d < r->dimensions; d++) {
        r->kernel[d] = random_int(1, r->dimensions == 3 ? 3 : 5);
        r->conv.stride[d] = random_int(2, 4);
        r->conv.dilation[d] = one_in(4) ? 2 : 1;
        r->image[d] = random_int(2, pixels[r->dimensions - 1] / (many_images ? 4 : 1));
        draw_padding(r, d);
    }
    r->m = many_images ? random_int(5, 20) : random_int(1, 2);
    r->n = random_int(2, 20);
    r->k = one_in(2) ? random_int(1, 4) : random_int(5, 24);
    if (one_in(3)) {
        r->conv.groups = random_int(2, 70);
        r->n = 1;
        r->k = random_int(1, 2);
    }
    r->large = true;
    finish_geometry(r, r->pass == DNL_FORWARD ? 1 : 1000);
    if (r->pass == DNL_FORWARD) {
        int outputs = r->n;
        r->n = r->k;
        r->k = outputs;
    }
}

/* With few channels on one side, the weights' gradient swaps its factors, takes the inputs by
 * blocks, or folds the taps. */
static inline void lopsided_geometry(recipe *r)
{
    bool few_outputs = !one_in(3);
    draw_windows(r);
    r->m = random_int(1, 9);
    r->n = few_outputs ? random_int(1, 10) : random_int(16, 90);
    r->k = few_outputs ? random_int(20, 300) : random_int(1, 4);
    r->large = true;
    finish_geometry(r, 12);
}

/* Many groups of a few channels, which the weights' gradient may put in the lanes. */
static inline void thin_group_geometry(recipe *r)
{
    draw_windows(r);
    r->m = random_int(1, 9);
    r->conv.groups = one_in(4) ? random_int(100, 200) : random_int(2, 40);
    r->n = random_int(1, 4);
    r->k = random_int(1, 4);
    r->large = true;
    finish_geometry(r, 6);
}

/* Each layer stretches the sizes that one kind of blocking cuts, up to these. */
static inline void large_geometry(recipe *r)
{
    static const struct {
        int batch, groups, outputs, inputs, dimensions, image[3], kernel, stride;
    } layers[] = {{1, 1, 32, 32, 2, {70, 70}, 3, 1},   {1, 1, 300, 400, 2, {8, 8}, 3, 1},
                  {1, 1, 20, 20, 2, {6, 1500}, 3, 1},  {24, 1, 40, 40, 2, {12, 12}, 3, 1},
                  {1, 1, 3, 32, 2, {90, 130}, 3, 1},   {1, 1, 40, 3, 2, {130, 130}, 7, 2},
                  {2, 1, 90, 70, 2, {40, 40}, 3, 2},   {1, 1, 60, 900, 2, {16, 16}, 1, 1},
                  {1, 80, 1, 1, 2, {50, 70}, 3, 1},    {2, 8, 12, 12, 2, {30, 30}, 3, 1},
                  {2, 1, 16, 16, 1, {6000}, 5, 1},     {1, 1, 16, 1, 1, {30000}, 200, 40},
                  {1, 1, 24, 24, 3, {9, 20, 20}, 3, 1}};
    int i = random_int(0, COUNT(layers) - 1);
    r->m = random_int((layers[i].batch + 1) / 2, layers[i].batch);
    r->n = random_int((layers[i].outputs + 1) / 2, layers[i].outputs);
    r->k = random_int((layers[i].inputs + 1) / 2, layers[i].inputs);
    r->conv.groups = layers[i].groups;
    r->dimensions = layers[i].dimensions;
    for (int d = 0; d < r->dimensions; d++) {
        r->image[d] = random_int(layers[i].image[d] * 3 / 4, layers[i].image[d]);
        r->kernel[d] = layers[i].kernel;
        r->conv.stride[d] = layers[i].stride;
        r->conv.padding[d] = layers[i].kernel / 2;
    }
    r->large = true;
    finish_geometry(r, 6);
}

/* ---- Families -------------------------------------------------------------------------------- */

/* clang-format off */
static const family conv_families[] = {
    {"conv/forward",           CONV, DNL_FORWARD,          f32_types,      any_geometry,       150, IN_PARTS},
    {"conv/forward_types",     CONV, DNL_FORWARD,          any_types,      any_geometry,        66, 0},
    {"conv/forward_int8",      CONV, DNL_FORWARD,          int8_types,     any_geometry,        60, 0},
    {"conv/forward_depthwise", CONV, DNL_FORWARD,          common_types,   depthwise_geometry,  60, 0},
    {"conv/forward_pointwise", CONV, DNL_FORWARD,          common_types,   pointwise_geometry,  40, 0},
    {"conv/forward_extreme",   CONV, DNL_FORWARD,          common_types,   extreme_geometry,    25, 0},
    {"conv/forward_winograd",  CONV, DNL_FORWARD,          f32_types,      winograd_geometry,   30, BY_WINOGRAD},
    {"conv/forward_small",     CONV, DNL_FORWARD,          common_types,   small_image_geometry, 30, 0},
    {"conv/forward_padded",    CONV, DNL_FORWARD,          common_types,   padded_geometry,     50, TRIMMED},
    {"conv/forward_scattered", CONV, DNL_FORWARD,          common_types,   scattered_geometry,  20, BY_SCATTER},
    {"conv/forward_long",      CONV, DNL_FORWARD,          common_types,   long_row_geometry,   40, 0},
    {"conv/forward_large",     CONV, DNL_FORWARD,          common_types,   large_geometry,      10, TASKS},
    {"conv/data",              CONV, DNL_BACKWARD_DATA,    f32_types,      any_geometry,        70, 0},
    {"conv/data_types",        CONV, DNL_BACKWARD_DATA,    gradient_types, any_geometry,        30, 0},
    {"conv/data_depthwise",    CONV, DNL_BACKWARD_DATA,    training_types, depthwise_geometry,  30, 0},
    {"conv/data_pointwise",    CONV, DNL_BACKWARD_DATA,    training_types, pointwise_geometry,  15, 0},
    {"conv/data_extreme",      CONV, DNL_BACKWARD_DATA,    training_types, extreme_geometry,    12, 0},
    {"conv/data_winograd",     CONV, DNL_BACKWARD_DATA,    f32_types,      winograd_geometry,   20, BY_WINOGRAD},
    {"conv/data_small",        CONV, DNL_BACKWARD_DATA,    training_types, small_image_geometry, 10, 0},
    {"conv/data_padded",       CONV, DNL_BACKWARD_DATA,    training_types, padded_geometry,     15, TRIMMED},
    {"conv/data_scattered",    CONV, DNL_BACKWARD_DATA,    training_types, scattered_geometry,  20, BY_SCATTER},
    {"conv/data_large",        CONV, DNL_BACKWARD_DATA,    training_types, large_geometry,       5, TASKS},
    {"conv/weights",           CONV, DNL_BACKWARD_WEIGHTS, f32_types,      any_geometry,        70, 0},
    {"conv/weights_types",     CONV, DNL_BACKWARD_WEIGHTS, gradient_types, any_geometry,        30, 0},
    {"conv/weights_depthwise", CONV, DNL_BACKWARD_WEIGHTS, training_types, depthwise_geometry,  30, 0},
    {"conv/weights_pointwise", CONV, DNL_BACKWARD_WEIGHTS, training_types, pointwise_geometry,  15, 0},
    {"conv/weights_extreme",   CONV, DNL_BACKWARD_WEIGHTS, training_types, extreme_geometry,    12, 0},
    {"conv/weights_3x3",       CONV, DNL_BACKWARD_WEIGHTS, f32_types,      winograd_geometry,   20, WINOGRAD_LIVE},
    {"conv/weights_small",     CONV, DNL_BACKWARD_WEIGHTS, training_types, small_image_geometry, 15, 0},
    {"conv/weights_lopsided",  CONV, DNL_BACKWARD_WEIGHTS, training_types, lopsided_geometry,   20, 0},
    {"conv/weights_groups",    CONV, DNL_BACKWARD_WEIGHTS, training_types, thin_group_geometry, 20, 0},
    {"conv/weights_large",     CONV, DNL_BACKWARD_WEIGHTS, training_types, large_geometry,       5, TASKS},
};
/* clang-format on */

#endif
