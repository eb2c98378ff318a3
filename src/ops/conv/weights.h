/* Packs a convolution's weights in the order of its terms. */
#ifndef DNL_OPS_CONV_WEIGHTS_H
#define DNL_OPS_CONV_WEIGHTS_H

#include "terms.h"

/* ---- Weights as B ---------------------------------------------------------------------------- */

/* [group][panel][k][column]. They are packed a tap at a time if their inputs or outputs are
 * adjacent. In PyTorch's order only the taps are, so those are transposed, an input at a time. */
typedef struct dnl_weight_panels {
    dnl_packer packer;
    int64_t tap[DNL_AXES];                   /* bytes in a panel */
    int64_t term_bytes, panel_bytes, panels; /* the last is for one group */
    int64_t taps_a_call;                     /* 0 if it goes by the packer */
    int64_t source_start, panel_start;       /* of a call's taps, which may run backward */
    dnl_kernel by_taps[DNL_MAX_GROUP][2];    /* [the input's place in its group][the last panel] */
} dnl_weight_panels;

DNL_COLD static void dnl_build_tap_packer(dnl_setup *s, dnl_weight_panels *w,
                                          const dnl_conv_problem *p)
{
    const dnl_packer *packer = &w->packer;
    dnl_dim taps = dnl_copy_dim(1, 0, 0);
    for (int axis = DNL_X; axis >= 0; axis--) {
        dnl_dim outer = dnl_copy_dim(p->axis[axis].taps, p->axis[axis].tap_stride, w->tap[axis]);
        if (taps.size == 1)
            taps = outer;
        else if (outer.size == 1 || dnl_continues(&outer, &taps))
            taps.size *= outer.size;
        else
            break;
    }
    w->taps_a_call = taps.size;
    if (taps.stride[DNL_SLOT_A] < 0) {
        w->source_start = (taps.size - 1) * taps.stride[DNL_SLOT_A];
        w->panel_start = (taps.size - 1) * taps.stride[DNL_SLOT_DST];
        taps = dnl_copy_dim(taps.size, -taps.stride[DNL_SLOT_A], -taps.stride[DNL_SLOT_DST]);
    }

    dnl_type from = packer->from.type, to = packer->to.type;
    dnl_dim cols = dnl_copy_dim(packer->width, packer->from.line, packer->to.line);
    bool transposes = dnl_must_transpose(&taps, &cols, dnl_type_size(from));
    dnl_place word = dnl_place_of(DNL_SLOT_DST, dnl_bits_type((int)packer->to.line));
    for (int i = 0; i < packer->to.group; i++) {
        dnl_program program = dnl_new_program(s);
        dnl_value x = transposes ? dnl_lane_input(&program)
                                 : dnl_lane_load(&program, dnl_place_of(DNL_SLOT_A, from));
        x = dnl_lane_repack(&program, from, to, x);
        if (dnl_is_integer(to) && i + 1 < packer->to.group) /* its sign would spread */
            x = dnl_lane_with_bits(&program, DNL_LANE_AND, x, (1U << 8 * dnl_type_size(to)) - 1);
        if (i > 0)
            x = dnl_lane_join(&program, dnl_lane_load(&program, word), x, to, i);
        dnl_lane_store(&program, word, x);
        dnl_kernel_desc desc;
        dnl_describe_kernel(&desc, transposes ? DNL_METHOD_TRANSPOSE : DNL_METHOD_MAP, &taps, &cols,
                            &program);
        desc.format.a = from;
        desc.row_counts = DNL_ROWS_EXACT;
        desc.layout[DNL_SLOT_DST].padded = true;
        dnl_build_full_and_last(s, &desc, p->outputs, w->by_taps[i]);
    }
}

DNL_COLD static void dnl_build_weight_panels(dnl_setup *s, dnl_weight_panels *w,
                                             const dnl_conv_problem *p, const dnl_terms *t,
                                             const dnl_tile *tile)
{
    dnl_packer *packer = &w->packer;
    int size = dnl_type_size(p->weights_type);
    packer->from = dnl_view_of(p->weights_type, p->outputs > 1 ? p->weights_output : size,
                               p->inputs > 1 ? p->weights_input : size);
    packer->width = tile->nr;
    packer->lines = p->outputs;
    packer->k = p->inputs;
    packer->block_k = dnl_max(p->inputs, 1);
    packer->granule = dnl_granule(tile);
    dnl_lay_out_pack(packer, tile->format.b, tile->format.group, s->backend->lanes);

    int64_t step_bytes = packer->to.k / tile->format.group;
    for (int axis = 0; axis < DNL_AXES; axis++)
        w->tap[axis] = t->packed[axis] * step_bytes;
    w->term_bytes = t->k * step_bytes;
    w->panel_bytes = t->count * w->term_bytes;
    w->panels = dnl_div_up(p->outputs, tile->nr);
    bool scattered = p->weights_input != size && packer->from.line != size;
    if (p->inputs > 0 && scattered && dnl_conv_taps(p) > 1)
        dnl_build_tap_packer(s, w, p);
    else if (p->inputs > 0)
        dnl_build_packer(s->backend, packer);
}

/* Packs one panel, counted through all the groups, and returns where it is. */
static char *dnl_pack_weight_panel(const dnl_weight_panels *w, const dnl_conv_problem *p,
                                   const char *weights, char *packed, int64_t panel)
{
    const dnl_packer *packer = &w->packer;
    int64_t first = panel % w->panels * packer->width,
            cols = dnl_min(packer->width, p->outputs - first);
    char *start = packed + panel * w->panel_bytes;
    if (cols < packer->width || (w->taps_a_call && packer->granule > packer->to.group))
        memset(start, 0, (size_t)w->panel_bytes);
    for (int64_t tap = 0; tap < dnl_conv_taps(p) && p->inputs > 0;
         tap += dnl_max(w->taps_a_call, 1)) {
        const char *from =
            weights + panel / w->panels * p->weights_group + first * p->weights_output;
        char *to = start;
        int64_t rest = tap;
        for (int axis = DNL_X; axis >= 0; axis--) {
            int64_t index = dnl_next_digit(&rest, p->axis[axis].taps);
            from += index * p->axis[axis].tap_stride;
            to += index * w->tap[axis];
        }
        if (!w->taps_a_call)
            dnl_pack(packer, from, to, cols, p->inputs);
        for (int64_t k = 0; w->taps_a_call && k < p->inputs; k++) {
            dnl_call call;
            call.rows = w->taps_a_call;
            call.slot[DNL_SLOT_A] = (char *)from + w->source_start + k * packer->from.k;
            call.slot[DNL_SLOT_DST] = to + w->panel_start + dnl_view_offset(&packer->to, 0, k);
            dnl_call_kernel(&w->by_taps[k & (packer->to.group - 1)][cols < packer->width], &call);
        }
    }
    return start;
}

/* Describes a kernel that multiplies pixels of a patch by those panels. */
static void dnl_describe_patch_product(dnl_kernel_desc *desc, const dnl_conv_patch *patch,
                                       const dnl_terms *t, const dnl_weight_panels *w,
                                       const dnl_tile *tile)
{
    dnl_layout a = {patch->output[DNL_X], t->k_stride * tile->format.group, false};
    dnl_layout b = {w->packer.to.k, w->packer.to.line, true};
    dnl_use_tile(desc, tile);
    desc->layout[DNL_SLOT_A] = a;
    desc->layout[DNL_SLOT_B] = b;
    desc->b_panel = w->panel_bytes;
    desc->k = t->k;
    desc->batch = DNL_BATCH_LIST;
}

/* ---- Weights in any other layout ------------------------------------------------------------- */

DNL_COLD static void dnl_store_as_f32(dnl_program *p, dnl_value x, const void *type)
{
    dnl_lane_store(p, dnl_place_of(DNL_SLOT_DST, DNL_F32),
                   dnl_lane_widen(p, *(const dnl_type *)type, x));
}

/* From all the weights to a copy with the given strides for the axes, inputs, outputs and groups.
 */
DNL_COLD static void dnl_weights_space(const dnl_conv_problem *p,
                                       const int64_t to[DNL_SUMMED_LOOPS + 2], dnl_space *space)
{
    const int64_t sizes[] = {p->axis[DNL_Z].taps, p->axis[DNL_Y].taps, p->axis[DNL_X].taps,
                             p->inputs,           p->outputs,          p->groups};
    const int64_t from[] = {p->axis[DNL_Z].tap_stride, p->axis[DNL_Y].tap_stride,
                            p->axis[DNL_X].tap_stride, p->weights_input,
                            p->weights_output,         p->weights_group};
    space->rank = DNL_COUNT(sizes);
    for (int i = 0; i < space->rank; i++)
        space->dim[i] = dnl_copy_dim(sizes[i], from[i], to[i]);
}

/* A map of them to such a copy, in f32. */
DNL_COLD static const dnl_mapper *dnl_build_weight_copy(dnl_setup *s, const dnl_conv_problem *p,
                                                        const int64_t to[DNL_SUMMED_LOOPS + 2])
{
    dnl_space space;
    dnl_weights_space(p, to, &space);
    dnl_route route = {DNL_SLOT_A, DNL_SLOT_A, DNL_SLOT_DST, DNL_SLOT_FREE, p->route.b};
    dnl_map_program program = {p->weights_type, dnl_store_as_f32, &p->weights_type};
    return dnl_build_mapper(s, &space, route, program);
}

static void dnl_copy_weights(const dnl_mapper *copy, const char *weights, char *to)
{
    dnl_frame frame;
    frame.call.slot[DNL_SLOT_A] = (char *)weights;
    frame.call.slot[DNL_SLOT_DST] = to;
    frame.executor = NULL;
    dnl_run_mapper(copy, &frame);
}

#endif
