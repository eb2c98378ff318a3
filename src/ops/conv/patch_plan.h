/* Prices the filling of a patch, and builds the movers that do it. */
#ifndef DNL_OPS_CONV_PATCH_PLAN_H
#define DNL_OPS_CONV_PATCH_PLAN_H

#include "patch.h"

typedef struct dnl_patch_conversion {
    dnl_type from, to;
    dnl_type zero_point; /* integers that become floats lose theirs, which is in slot B */
    int half;            /* of a pair, from 1, or 0 */
} dnl_patch_conversion;

DNL_COLD static void dnl_convert_for_patch(dnl_program *p, dnl_value x, const void *context)
{
    const dnl_patch_conversion *c = (const dnl_patch_conversion *)context;
    dnl_place element = dnl_place_of(DNL_SLOT_DST, c->half ? DNL_S32 : c->to);
    if (c->zero_point)
        x = dnl_lane_binary(p, DNL_LANE_ISUB, x,
                            dnl_lane_load(p, dnl_place_of(DNL_SLOT_B, c->zero_point)));
    x = dnl_lane_repack(p, c->from, c->to, x);
    dnl_lane_store(p, element,
                   c->half == 2 ? dnl_lane_join(p, dnl_lane_load(p, element), x, c->to, 1) : x);
}

/* Movers from a tensor of the given type into elements like the patch's. */
static void dnl_build_patch_movers(dnl_setup *s, const dnl_conv_patch *patch, dnl_type type,
                                   const dnl_row_dim *pixels, const dnl_row_dim *channels,
                                   dnl_mover movers[2])
{
    for (int i = 0; i <= patch->paired; i++) {
        dnl_patch_conversion conversion = {type, patch->type,
                                           patch->type == DNL_F32 ? patch->zero_type : DNL_NO_TYPE,
                                           patch->paired + i};
        dnl_map_program program = {type, dnl_convert_for_patch, &conversion};
        dnl_build_mover(s, &movers[i], pixels, channels, program, DNL_SLOT_FREE);
    }
}

/* Returns true if it has made the row one run, of pixels that have a single channel. That keeps the
 * lanes full. */
DNL_COLD static bool dnl_patch_row_dims(const dnl_backend *backend, const dnl_conv_patch *patch,
                                        const dnl_conv_problem *p, dnl_dim *pixels,
                                        dnl_dim *channels)
{
    const dnl_axis *x = &p->axis[DNL_X];
    int64_t extent =
        dnl_min(dnl_patch_extent(x, patch->folded[DNL_X], patch->width), dnl_max(x->in, 1));
    *pixels = dnl_copy_dim(
        extent,
        extent == 1 ? 0 : x->src_stride * (patch->folded[DNL_X] ? dnl_min(x->stride, x->in) : 1),
        patch->element[DNL_X]);
    *channels = dnl_copy_dim(patch->groups * p->inputs, p->src_channel, patch->channel);
    if (channels->size % backend->lanes == 0 || patch->groups < p->groups || p->dynamic_width ||
        dnl_abs(p->src_channel) > dnl_type_size(p->src_type) || !dnl_continues(pixels, channels))
        return false;
    channels->size *= pixels->size;
    *pixels = *channels;
    channels->size = 1;
    return true;
}

/* With pixels in the lanes, a move's other dimension may be the rows, if they far outnumber the
 * channels and no transposition is lost. Returns true if it has made it so. */
DNL_COLD static bool dnl_move_by_planes(const dnl_conv_patch *patch, const dnl_conv_problem *p,
                                        const dnl_dim *pixels, dnl_dim *channels)
{
    const dnl_axis *y = &p->axis[DNL_Y];
    int64_t count = dnl_min(dnl_patch_extent(y, patch->folded[DNL_Y], patch->rows), y->in);
    if (count < 2 ||
        (channels->size > 1 &&
         (2 * channels->size >= count ||
          dnl_must_transpose(channels, pixels, dnl_type_size(p->src_type)))) ||
        !dnl_pixels_are_denser(pixels, channels))
        return false;
    dnl_dim rows =
        dnl_copy_dim(count, y->src_stride * (patch->folded[DNL_Y] ? dnl_min(y->stride, y->in) : 1),
                     patch->element[DNL_Y]);
    *channels = rows;
    return true;
}

/* What filling one plane of a patch costs. */
DNL_COLD static double dnl_patch_cycles(const dnl_backend *backend, const dnl_conv_patch *patch,
                                        const dnl_conv_problem *p)
{
    dnl_dim pixels, channels;
    dnl_patch_row_dims(backend, patch, p, &pixels, &channels);
    int64_t moves = channels.size;
    if (!dnl_move_by_planes(patch, p, &pixels, &channels))
        moves = dnl_patch_extent(&p->axis[DNL_Y], patch->folded[DNL_Y], patch->rows);
    return (double)(moves * dnl_patch_folds(patch, p)) * dnl_row_cycles(backend, &pixels, &channels,
                                                                        dnl_type_size(p->src_type),
                                                                        dnl_element_size(patch));
}

/* `whole_boxes` says that even the last box of a row is filled to the full width. */
DNL_COLD static void dnl_build_patch(dnl_setup *s, dnl_conv_patch *patch, const dnl_conv_problem *p,
                                     bool whole_boxes)
{
    enum { MOST_LOOKED_AT = 4096 }; /* boxes along a row, so that creation stays quick */
    const dnl_axis *x = &p->axis[DNL_X];
    dnl_row_dim pixels, channels;
    patch->flat_rows = dnl_patch_row_dims(s->backend, patch, p, &pixels.dim, &channels.dim);
    int64_t box = channels.dim.size, run = patch->flat_rows ? patch->groups * p->inputs : 1;
    channels.dim.size = dnl_channels_a_move(box, p->src_channel, x->src_stride);
    patch->channels_a_move = channels.dim.size * run;
    channels.widths = dnl_block_widths(box, channels.dim.size, false);
    dnl_expect_width(&channels.widths,
                     p->groups * p->inputs % dnl_max(box, 1) % dnl_max(channels.dim.size, 1));
    patch->by_planes = dnl_move_by_planes(patch, p, &pixels.dim, &channels.dim);
    if (patch->by_planes) {
        patch->channels_a_move = run;
        DNL_CLEAR(channels.widths);
    }
    DNL_CLEAR(pixels.widths);
    bool unforeseen = p->dynamic_width ||
                      x->out / patch->width * dnl_folds_along(patch, p, DNL_X) > MOST_LOOKED_AT;
    for (int64_t start = 0; start < (unforeseen ? 1 : x->out) && !pixels.widths.any;
         start += patch->width) {
        int64_t outputs = whole_boxes ? patch->width : dnl_min(patch->width, x->out - start);
        for (int64_t fold = 0; fold < (unforeseen ? 1 : dnl_folds_along(patch, p, DNL_X)); fold++) {
            dnl_reach reach = dnl_reach_of(x, patch->folded[DNL_X], fold, x->in, start, outputs);
            dnl_expect_width(&pixels.widths, (reach.end - reach.first) * run);
        }
    }
    if (unforeseen)
        dnl_expect_any_width(&pixels.widths, pixels.dim.size);

    dnl_build_patch_movers(s, patch, p->src_type, &pixels, &channels, patch->movers);
}

#endif
