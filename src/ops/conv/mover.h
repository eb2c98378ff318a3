/* Moves one row of an image, pixels by channels, through a lane program: into a patch, or from the
 * sums to dst. Whichever dimension is denser in the destination goes in the lanes.
 *
 * A kernel's number of columns is fixed, so there is one for each width that is expected. If others
 * may come, they are made up of powers of two. */
#ifndef DNL_OPS_CONV_MOVER_H
#define DNL_OPS_CONV_MOVER_H

#include "../output.h"

enum {
    DNL_MOST_EXPECTED_WIDTHS = 4,
    DNL_WIDEST_PIECE = 64,
    DNL_MOST_WIDTHS = DNL_MOST_EXPECTED_WIDTHS + 7
};

/* A set of widths, largest first. */
typedef struct dnl_widths {
    int count;
    bool any; /* it has the powers of two */
    int64_t width[DNL_MOST_WIDTHS];
} dnl_widths;

static void dnl_insert_width(dnl_widths *set, int64_t width)
{
    int at = 0;
    while (at < set->count && set->width[at] > width)
        at++;
    if (at < set->count && set->width[at] == width)
        return;
    memmove(&set->width[at + 1], &set->width[at], (size_t)(set->count++ - at) * sizeof width);
    set->width[at] = width;
}

static void dnl_expect_any_width(dnl_widths *set, int64_t most)
{
    for (int64_t width = 1; width <= dnl_min(most, DNL_WIDEST_PIECE); width *= 2)
        dnl_insert_width(set, width);
    set->any = true;
}

static void dnl_expect_width(dnl_widths *set, int64_t width)
{
    if (width <= 0 || set->any)
        return;
    if (set->count < DNL_MOST_EXPECTED_WIDTHS)
        dnl_insert_width(set, width);
    for (int i = 0; i < set->count; i++)
        if (set->width[i] == width)
            return;
    dnl_expect_any_width(set, set->width[0]);
}

/* The widths of the blocks that a total is cut into. */
DNL_COLD static dnl_widths dnl_block_widths(int64_t total, int64_t block, bool any)
{
    dnl_widths set;
    DNL_CLEAR(set);
    dnl_expect_width(&set, block);
    if (any)
        dnl_expect_any_width(&set, block);
    dnl_expect_width(&set, total % dnl_max(block, 1));
    return set;
}

/* The planes of a channels-first image are moved a few at a time, row after row, so that each is a
 * stream that the hardware's prefetchers can follow. */
static int64_t dnl_channels_a_move(int64_t channels, int64_t channel_stride, int64_t pixel_stride)
{
    enum { STREAMS = 16, PAGE = 4096 };
    bool planes = dnl_abs(channel_stride) > dnl_max(dnl_abs(pixel_stride), PAGE);
    return planes ? dnl_min(channels, STREAMS) : channels;
}

typedef struct dnl_mover {
    bool pixels_in_lanes;
    int slots;
    dnl_widths widths;
    dnl_kernel kernels[DNL_MOST_WIDTHS];
    dnl_dim cols;
} dnl_mover;

/* Runs the kernels over `cols` columns. It leaves the call's slots somewhere along the way. */
static inline void dnl_run_in_pieces(const dnl_mover *m, dnl_call *call, int64_t cols)
{
    for (int i = 0; cols > 0;) {
        while (m->widths.width[i] > cols)
            i++;
        dnl_call_kernel(&m->kernels[i], call);
        cols -= m->widths.width[i];
        dnl_move_along(call->slot, m->slots, &m->cols, cols ? m->widths.width[i] : 0);
    }
}

static inline void dnl_move_row(const dnl_mover *m, dnl_call *call, int64_t pixels,
                                int64_t channels)
{
    call->rows = m->pixels_in_lanes ? channels : pixels;
    dnl_run_in_pieces(m, call, m->pixels_in_lanes ? pixels : channels);
}

/* One of a row's two dimensions. */
typedef struct dnl_row_dim {
    dnl_dim dim; /* its size is the largest that will be moved */
    dnl_widths widths;
} dnl_row_dim;

static bool dnl_pixels_are_denser(const dnl_dim *pixels, const dnl_dim *channels)
{
    if (pixels->size == 1 || channels->size == 1)
        return pixels->size > 1;
    return dnl_abs(pixels->stride[DNL_SLOT_DST]) < dnl_abs(channels->stride[DNL_SLOT_DST]);
}

static bool dnl_must_transpose(const dnl_dim *rows, const dnl_dim *cols, int size)
{
    return rows->stride[DNL_SLOT_A] == size && dnl_abs(cols->stride[DNL_SLOT_A]) > size;
}

/* What it costs to load or store a vector whose elements are not adjacent. */
static double dnl_strided_cycles(const dnl_backend *backend, int64_t lanes, int size,
                                 int64_t stride)
{
    return (double)(size == 4 && stride <= backend->near_stride ? dnl_min(lanes, 2 + stride * 3 / 8)
                                                                : lanes);
}

/* What a row costs, whose source has elements of `from` bytes, and its destination of `to`. */
DNL_COLD static double dnl_row_cycles(const dnl_backend *backend, const dnl_dim *pixels,
                                      const dnl_dim *channels, int from, int to)
{
    const double call = 40, copy = 3, transposition = 5.5;
    bool on_pixels = dnl_pixels_are_denser(pixels, channels);
    const dnl_dim *cols = on_pixels ? pixels : channels, *rows = on_pixels ? channels : pixels;
    int64_t lanes = dnl_min(cols->size, backend->lanes);
    double vector = dnl_must_transpose(rows, cols, from) && rows->size >= 4 ? transposition
                    : cols->stride[DNL_SLOT_A] <= from
                        ? copy
                        : dnl_strided_cycles(backend, lanes, from, cols->stride[DNL_SLOT_A]);
    if (cols->stride[DNL_SLOT_DST] > to)
        vector += dnl_strided_cycles(backend, lanes, to, cols->stride[DNL_SLOT_DST]);
    return call + (double)(rows->size * dnl_div_up(cols->size, backend->lanes)) * vector;
}

/* What a mapper would take for the space, which this uses up. */
DNL_COLD static double dnl_map_cycles(const dnl_backend *backend, dnl_space *space, dnl_type from,
                                      int to)
{
    const double start = 80, task = 30;
    dnl_mapper m;
    dnl_simplify(space);
    m.outer = *space;
    dnl_plan_mapper(&m, from);
    return start + (double)dnl_points(&m.outer, NULL) *
                       (task + dnl_row_cycles(backend, &m.rows, &m.cols, dnl_type_size(from), to));
}

/* The source is slot A, of the given type, and the program looks at `slots` slots. */
DNL_COLD static void dnl_build_mover(dnl_setup *s, dnl_mover *m, const dnl_row_dim *pixels,
                                     const dnl_row_dim *channels, dnl_map_program program,
                                     int slots)
{
    m->pixels_in_lanes = dnl_pixels_are_denser(&pixels->dim, &channels->dim);
    const dnl_row_dim *cols = m->pixels_in_lanes ? pixels : channels,
                      *rows = m->pixels_in_lanes ? channels : pixels;
    m->slots = slots;
    m->widths = cols->widths;
    m->cols = cols->dim;

    bool transposes = dnl_must_transpose(&rows->dim, &cols->dim, dnl_type_size(program.type));
    dnl_program written = dnl_write_map_program(s, program, transposes);
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, transposes ? DNL_METHOD_TRANSPOSE : DNL_METHOD_MAP, &rows->dim,
                        &cols->dim, &written);
    dnl_pad_constant_operands(s, &desc);
    desc.format.a = program.type;
    desc.row_counts = rows->widths.count == 1 && rows->widths.width[0] == desc.rows ? DNL_ROWS_EXACT
                                                                                    : DNL_ROWS_ANY;
    for (int i = 0; i < m->widths.count && desc.rows > 0; i++) {
        desc.cols = m->widths.width[i];
        s->backend->build(s->backend, &desc, &m->kernels[i]);
    }
}

/* A map kernel of one fixed size. */
static void dnl_build_map(dnl_setup *s, dnl_dim rows, dnl_dim cols, const dnl_program *program,
                          dnl_kernel *kernel)
{
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, DNL_METHOD_MAP, &rows, &cols, program);
    desc.row_counts = DNL_ROWS_EXACT;
    s->backend->build(s->backend, &desc, kernel);
}

#endif
