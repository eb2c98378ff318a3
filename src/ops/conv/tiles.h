/* What both uses of Winograd's method share: the choice of tile, and transforms along two axes.
 *
 * Each transform is two passes along one axis, over a row of tiles. They take a few channels at a
 * time, so that what lies between them stays in L1. */
#ifndef DNL_OPS_CONV_TILES_H
#define DNL_OPS_CONV_TILES_H

#include "forward_plan.h"
#include "transforms.h"

/* ---- The tile -------------------------------------------------------------------------------- */

/* Down and across. */
static const int dnl_winograd_points[][2] = {{6, 6}, {4, 6}, {6, 4}, {4, 4}, {1, 6}, {6, 1}};

/* With fewer, pixels' sizes vary so much that the guards reject many tiles. */
enum { DNL_FEWEST_WINOGRAD_CHANNELS = 8 };

/* `other` is the type of the factor beside src. */
static bool dnl_suits_winograd(const dnl_conv_problem *p, dnl_type other)
{
    return p->src_type == DNL_F32 && other == DNL_F32 && !p->dynamic_width &&
           p->inputs >= DNL_FEWEST_WINOGRAD_CHANNELS;
}

/* Returns false if the axis cannot have that many points. With one, it is folded instead. */
static bool dnl_filter_for(const dnl_axis *axis, int points, int most_taps, dnl_filter *f)
{
    dnl_filter folded = {1, 1, 1, 1, 1, 1};
    *f = folded;
    if (points == 1)
        return true;
    if (axis->stride != 1 || axis->taps < 2 || axis->taps > most_taps)
        return false;
    f->points = points;
    f->taps = f->all_taps = (int)axis->taps;
    f->dilation = axis->dilation;
    if (f->taps >= points) { /* chunks of 3 taps make 4 outputs, and those of 4 make 3 */
        f->taps = dnl_div_up(f->all_taps, 3) * 3 <= dnl_div_up(f->all_taps, 4) * 4 ? 3 : 4;
        f->chunks = (int)dnl_div_up(f->all_taps, f->taps);
    }
    f->outputs = points - f->taps + 1;
    return true;
}

/* Also gives the patch everything but its size. */
DNL_COLD static bool dnl_choose_filters(const dnl_conv_problem *p, const int points[2],
                                        dnl_filter *y, dnl_filter *x, dnl_conv_patch *patch)
{
    enum { LONGEST_KERNEL = 32, MOST_LATTICES = 64 };
    patch->type = DNL_F32;
    patch->groups = 1;
    patch->channels = p->inputs;
    patch->folded[DNL_Z] = true;
    patch->folded[DNL_Y] = points[0] == 1;
    patch->folded[DNL_X] = points[1] == 1;
    return dnl_filter_for(&p->axis[DNL_Y], points[0], points[0] - 1, y) &&
           dnl_filter_for(&p->axis[DNL_X], points[1],
                          points[0] == 1 ? LONGEST_KERNEL : points[1] - 1, x) &&
           y->dilation <= MOST_LATTICES / x->dilation;
}

/* Plans `c` with the given points, or returns false. */
typedef bool dnl_winograd_planner(const dnl_setup *s, dnl_convolver *c, const int points[2]);

/* Leaves the cheapest plan in `c`. Returns false if there is none. */
DNL_COLD static bool dnl_choose_points(const dnl_setup *s, dnl_convolver *c,
                                       dnl_winograd_planner *plan)
{
    int best = -1;
    double least = 0;
    for (int i = 0; i < DNL_COUNT(dnl_winograd_points); i++) {
        if (plan(s, c, dnl_winograd_points[i]) && (best < 0 || c->cycles < least)) {
            best = i;
            least = c->cycles;
        }
    }
    return best >= 0 && plan(s, c, dnl_winograd_points[best]);
}

DNL_COLD static const char *dnl_winograd_name(const dnl_filter *y, const dnl_filter *x)
{
    static const char *const names[2][3] = {{"winograd 4", "winograd 4x4", "winograd 4x6"},
                                            {"winograd 6", "winograd 6x4", "winograd 6x6"}};
    return y->points == 1 ? names[1][0] : names[y->points / 6][x->points / 3];
}

/* Appends a part to a worker's scratch, and returns its offset. */
static int64_t dnl_reserve(dnl_convolver *c, int64_t bytes)
{
    int64_t offset = c->scratch_bytes;
    c->scratch_bytes += dnl_round_up(bytes, DNL_CACHE_LINE);
    return offset;
}

/* ---- Two passes ------------------------------------------------------------------------------ */

static const double dnl_cycles_a_pass = 3.6; /* for each vector that it writes */

typedef struct dnl_passes {
    int count;        /* 1 if the tile is one pixel high */
    int64_t channels; /* at a time */
    int64_t rows[2];
    dnl_kernel kernels[2];
} dnl_passes;

static inline void dnl_run_passes(const dnl_passes *passes, const char *from, char *between,
                                  char *to, int64_t channels)
{
    dnl_call call;
    for (int64_t channel = 0; channel < channels; channel += passes->channels) {
        for (int i = 0; i < passes->count; i++) {
            call.rows = passes->rows[i];
            call.slot[DNL_SLOT_A] = i == 0 ? (char *)from + 4 * channel : between;
            call.slot[DNL_SLOT_DST] = i + 1 == passes->count ? to + 4 * channel : between;
            dnl_call_kernel(&passes->kernels[i], &call);
        }
    }
}

/* The most channels, dividing `channels`, for which `values` of each stay in L1. */
DNL_COLD static int64_t dnl_channels_a_pass(const dnl_setup *s, int64_t channels, int64_t values)
{
    int64_t lanes = s->backend->lanes, vectors = dnl_div_up(channels, lanes);
    int64_t count = dnl_min(vectors, dnl_max(s->backend->cpu->l1_bytes / 2 / (4 * lanes * values),
                                             DNL_CACHE_LINE / 4 / lanes));
    while (vectors % count)
        count--;
    return count * lanes;
}

static void dnl_add_pass(dnl_setup *s, dnl_passes *passes, dnl_dim rows, const dnl_program *program)
{
    passes->rows[passes->count] = rows.size;
    dnl_build_map(s, rows, dnl_copy_dim(passes->channels, 4, 4), program,
                  &passes->kernels[passes->count++]);
}

/* A transform that spreads a row of tiles, [row][column][channel], over
 * [point][tile][chunk][channel]. */
typedef struct dnl_spreading {
    void (*transform)(dnl_program *p, const dnl_filter *f, dnl_series from, dnl_series to);
    int64_t channels, height, width; /* of the source */
    int64_t pixel, row, tile, plane; /* bytes */
} dnl_spreading;

static dnl_spreading dnl_spreading_of_patch(const dnl_conv_patch *patch, const dnl_filter *y,
                                            const dnl_filter *x, int64_t depth)
{
    dnl_spreading layout = {dnl_transform_inputs,
                            depth,
                            y->points,
                            patch->width / x->dilation + x->all_taps - 1,
                            patch->element[DNL_X] * x->dilation,
                            patch->element[DNL_Y] * y->dilation,
                            0,
                            0};
    return layout;
}

/* Returns the bytes that lie between the passes. */
DNL_COLD static int64_t dnl_build_spreading(dnl_setup *s, const dnl_filter *y, const dnl_filter *x,
                                            const dnl_spreading *layout, dnl_passes *passes)
{
    bool flat = y->points == 1;
    passes->channels =
        dnl_channels_a_pass(s, layout->channels, flat ? 1 : y->points * layout->width);
    int64_t pixel = flat ? layout->pixel : 4 * passes->channels,
            row = dnl_odd_lines(layout->width * pixel);
    int64_t overlap = layout->transform == dnl_transform_inputs ? x->all_taps - 1 : 0;

    dnl_program program = dnl_new_program(s);
    if (!flat) {
        dnl_series rows = {DNL_SLOT_A, 0, layout->row}, between = {DNL_SLOT_DST, 0, row};
        layout->transform(&program, y, rows, between);
        dnl_add_pass(s, passes, dnl_copy_dim(layout->width, layout->pixel, pixel), &program);
    }

    program = dnl_new_program(s);
    for (int i = 0; i < y->points; i++) {
        for (int chunk = 0; chunk < x->chunks; chunk++) {
            dnl_series pixels = {DNL_SLOT_A, i * row + dnl_first_tap(x, chunk) * pixel, pixel},
                       planes = {DNL_SLOT_DST, layout->plane * i * x->points, layout->plane};
            planes.offset += 4 * dnl_round_up(layout->channels, s->backend->lanes) * chunk;
            layout->transform(&program, x, pixels, planes);
        }
    }
    dnl_add_pass(
        s, passes,
        dnl_copy_dim((layout->width - overlap) / x->outputs, x->outputs * pixel, layout->tile),
        &program);
    return flat ? 0 : y->points * row;
}

#endif
