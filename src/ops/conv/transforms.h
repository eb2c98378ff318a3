/* Winograd's minimal filtering along one axis, as lane programs.
 *
 * m outputs of a filter with r taps take m + r - 1 multiplications instead of m * r. The filter is
 * seen as a polynomial and evaluated at that many points, the inputs go through a matching
 * transform, the two are multiplied point by point, and a third transform gives the outputs.
 *
 * The points are 0, one or two pairs +-p, and infinity. A pair's two results share their even and
 * odd halves. The pairs 0.625 and 1.5 have half the rounding error of the usual 1 and 2. */
#ifndef DNL_OPS_CONV_TRANSFORMS_H
#define DNL_OPS_CONV_TRANSFORMS_H

#include "../../lanes/math.h"

enum { DNL_MAX_POINTS = 6 };

/* With one point, it is no transform at all. */
typedef struct dnl_filter {
    int points, taps, outputs;
    /* A kernel of `all_taps` may be too long for the points. It is then a sum of several chunks,
     * and the last of them starts early, so that it ends with the kernel. */
    int chunks, all_taps;
    /* A dilated kernel is a plain one on each lattice of pixels this far apart. */
    int64_t dilation;
} dnl_filter;

/* The outputs that one tile of each lattice make between them. */
static inline int64_t dnl_tile_span(const dnl_filter *f)
{
    return f->outputs * f->dilation;
}

static inline int dnl_first_tap(const dnl_filter *f, int chunk)
{
    return (int)dnl_min((int64_t)chunk * f->taps, f->all_taps - f->taps);
}

static inline int dnl_point_pairs(const dnl_filter *f)
{
    return f->points == 1 ? 0 : f->points / 2 - 1;
}

static float dnl_pair_point(const dnl_filter *f, int pair)
{
    return f->points == 4 ? 1.0f : pair == 0 ? 0.625f : 1.5f;
}

/* sum + x * factor, where `sum` may be DNL_NO_VALUE. */
static dnl_value dnl_add_scaled(dnl_program *p, dnl_value sum, dnl_value x, float factor)
{
    if (sum == DNL_NO_VALUE)
        return factor == 1 ? x : dnl_lane_mul(p, x, dnl_lane_float(p, factor));
    if (factor == 1 || factor == -1)
        return factor == 1 ? dnl_lane_add(p, sum, x) : dnl_lane_sub(p, sum, x);
    return dnl_lane_fma(p, x, dnl_lane_float(p, factor), sum);
}

/* Each point takes the inputs as weighted by the polynomial whose roots are the other finite
 * points. */
static void dnl_transform_inputs(dnl_program *p, const dnl_filter *f, dnl_series from,
                                 dnl_series to)
{
    dnl_value d[DNL_MAX_POINTS];
    for (int i = 0; i < f->points; i++)
        d[i] = dnl_load_item(p, from, i);
    if (f->points == 1) {
        dnl_store_item(p, to, 0, d[0]);
        return;
    }
    int pairs = dnl_point_pairs(f), last = f->points - 1;
    float squares[2] = {dnl_pair_point(f, 0) * dnl_pair_point(f, 0),
                        dnl_pair_point(f, 1) * dnl_pair_point(f, 1)};
    for (int end = 0; end < 2; end++) { /* 0, and infinity */
        dnl_value x =
            dnl_add_scaled(p, d[end + last - 1], d[end], pairs == 1 ? -1 : squares[0] * squares[1]);
        dnl_store_item(p, to, end * last,
                       pairs == 1 ? x : dnl_add_scaled(p, x, d[end + 2], -squares[0] - squares[1]));
    }
    for (int pair = 0; pair < pairs; pair++) {
        dnl_value even = pairs == 1 ? d[2] : dnl_add_scaled(p, d[4], d[2], -squares[!pair]);
        dnl_value odd = pairs == 1 ? d[1] : dnl_add_scaled(p, d[3], d[1], -squares[!pair]);
        dnl_store_item(p, to, 1 + 2 * pair, dnl_add_scaled(p, even, odd, dnl_pair_point(f, pair)));
        dnl_store_item(p, to, 2 + 2 * pair, dnl_add_scaled(p, even, odd, -dnl_pair_point(f, pair)));
    }
}

/* Output i is the sum of each point's product, times the point to the power i. */
DNL_COLD static void dnl_transform_outputs(dnl_program *p, const dnl_filter *f, dnl_series from,
                                           dnl_series to)
{
    dnl_value halves[2][2]; /* [pair][odd] */
    float powers[2] = {1, 1};
    int pairs = dnl_point_pairs(f);
    for (int pair = 0; pair < pairs; pair++) {
        dnl_value plus = dnl_load_item(p, from, 1 + 2 * pair),
                  minus = dnl_load_item(p, from, 2 + 2 * pair);
        halves[pair][0] = dnl_lane_add(p, plus, minus);
        halves[pair][1] = dnl_lane_sub(p, plus, minus);
    }
    for (int i = 0; i < f->outputs; i++) {
        dnl_value y = i == 0                ? dnl_load_item(p, from, 0)
                      : i == f->outputs - 1 ? dnl_load_item(p, from, f->points - 1)
                                            : DNL_NO_VALUE;
        for (int pair = 0; pair < pairs; pair++) {
            y = dnl_add_scaled(p, y, halves[pair][i % 2], powers[pair]);
            powers[pair] *= dnl_pair_point(f, pair);
        }
        dnl_store_item(p, to, i, y);
    }
}

/* The adjoint of that: each point takes the outputs' gradients, times its own powers. */
static void dnl_transform_gradients(dnl_program *p, const dnl_filter *f, dnl_series from,
                                    dnl_series to)
{
    dnl_value d[DNL_MAX_POINTS] = {0};
    for (int i = 0; i < f->outputs; i++)
        d[i] = dnl_load_item(p, from, i);
    dnl_store_item(p, to, 0, d[0]);
    if (f->points > 1)
        dnl_store_item(p, to, f->points - 1, d[f->outputs - 1]);
    for (int pair = 0; pair < dnl_point_pairs(f); pair++) {
        float point = dnl_pair_point(f, pair), power = 1;
        dnl_value halves[2] = {d[0], d[1]}; /* the odd one lacks a factor of the point */
        for (int i = 2; i < f->outputs; i++) {
            power *= i % 2 ? 1 : point * point;
            halves[i % 2] = dnl_add_scaled(p, halves[i % 2], d[i], power);
        }
        dnl_store_item(p, to, 1 + 2 * pair, dnl_add_scaled(p, halves[0], halves[1], point));
        dnl_store_item(p, to, 2 + 2 * pair, dnl_add_scaled(p, halves[0], halves[1], -point));
    }
}

/* What one tap counts for at one point: the point's power, over the product of its distances from
 * the other finite points. */
DNL_COLD static double dnl_tap_factor(const dnl_filter *f, int point, int tap)
{
    if (point == f->points - 1)
        return tap == f->taps - 1;
    double at[DNL_MAX_POINTS] = {0}, factor = 1;
    for (int i = 1; i < f->points - 1; i++)
        at[i] = dnl_pair_point(f, (i - 1) / 2) * (i % 2 ? 1.0 : -1.0);
    for (int i = 0; i < f->points - 1; i++)
        factor /= i == point ? 1 : at[point] - at[i];
    for (int i = 0; i < tap; i++)
        factor *= at[point];
    return factor;
}

/* Transforms the weights along both axes, but for the first `skipped` along x. `from` steps along
 * x, and `to` through the points. */
DNL_COLD static void dnl_transform_weights(dnl_program *p, const dnl_filter *y, const dnl_filter *x,
                                           int skipped, dnl_series from, int64_t from_row,
                                           dnl_series to)
{
    for (int py = 0; py < y->points; py++) {
        dnl_value row[DNL_MAX_POINTS];
        for (int tx = skipped; tx < x->taps; tx++) {
            row[tx] = DNL_NO_VALUE;
            for (int ty = 0; ty < y->taps; ty++) {
                dnl_series taps = {from.slot, ty * from_row, from.step};
                float factor = (float)dnl_tap_factor(y, py, ty);
                if (factor != 0)
                    row[tx] = dnl_add_scaled(p, row[tx], dnl_load_item(p, taps, tx), factor);
            }
        }
        for (int px = 0; px < x->points; px++) {
            dnl_value sum = DNL_NO_VALUE;
            for (int tx = skipped; tx < x->taps; tx++) {
                float factor = (float)dnl_tap_factor(x, px, tx);
                if (factor != 0)
                    sum = dnl_add_scaled(p, sum, row[tx], factor);
            }
            dnl_store_item(p, to, py * x->points + px,
                           sum == DNL_NO_VALUE ? dnl_lane_float(p, 0) : sum);
        }
    }
}

/* The adjoint of that, added to the taps. `from` steps through the points, and `to` along x. */
DNL_COLD static void dnl_add_to_taps(dnl_program *p, const dnl_filter *y, const dnl_filter *x,
                                     dnl_series from, dnl_series to, int64_t to_row)
{
    for (int ty = 0; ty < y->taps; ty++, to.offset += to_row) {
        dnl_value sums[DNL_MAX_POINTS];
        for (int tx = 0; tx < x->taps; tx++)
            sums[tx] = dnl_load_item(p, to, tx);
        for (int px = 0; px < x->points; px++) {
            dnl_value column = DNL_NO_VALUE;
            for (int py = 0; py < y->points; py++) {
                float factor = (float)dnl_tap_factor(y, py, ty);
                if (factor != 0)
                    column = dnl_add_scaled(p, column, dnl_load_item(p, from, py * x->points + px),
                                            factor);
            }
            for (int tx = 0; tx < x->taps; tx++) {
                float factor = (float)dnl_tap_factor(x, px, tx);
                if (factor != 0)
                    sums[tx] = dnl_add_scaled(p, sums[tx], column, factor);
            }
        }
        for (int tx = 0; tx < x->taps; tx++)
            dnl_store_item(p, to, tx, sums[tx]);
    }
}

#endif
