/* The gradients of a recurrent layer's parameters. Once the walk has left the gradient of every
 * product in the workspace, each is that of an inner product whose batch is all the steps of all
 * the sequences. A bias is the weight of an input that is always 1. */
#ifndef DNL_OPS_RNN_GRADIENTS_H
#define DNL_OPS_RNN_GRADIENTS_H

#include "../run.h"
#include "walk.h"

typedef struct dnl_rnn_gradient {
    const dnl_recurrence *r;
    dnl_op *op;
    int slot, factor, gradient; /* the last two are sheets, and the factor may be none */
    int64_t first;              /* the parameter's row, and the gradient's column */
    int64_t row, direction;     /* the parameter's strides */
} dnl_rnn_gradient;

static inline char *dnl_rnn_workspace(const dnl_rnn_layer *l, const dnl_frame *frame)
{
    return l->workspace ? dnl_align(frame->call.slot[l->workspace], DNL_CACHE_LINE) : NULL;
}

static void dnl_run_rnn_gradient(const void *plan, const dnl_frame *frame)
{
    static const float one = 1;
    const dnl_rnn_gradient *g = (const dnl_rnn_gradient *)plan;
    const dnl_rnn_layer *l = &g->r->layer;
    const dnl_sheet *factor = &g->r->sheets.sheet[g->factor];
    const dnl_sheet *gradient = &g->r->sheets.sheet[g->gradient];
    const char *workspace = dnl_rnn_workspace(l, frame);
    dnl_args args;
    DNL_CLEAR(args);
    args.scratch = frame->scratch;
    args.scratch_bytes = g->op->info.scratch_bytes;
    for (int64_t i = 0; i < l->directions && frame->call.slot[g->slot]; i++) {
        args.src =
            g->factor ? workspace + factor->offset + i * factor->direction : (const char *)&one;
        args.diff_dst = workspace + gradient->offset + i * gradient->direction + 4 * g->first;
        args.diff_weights = frame->call.slot[g->slot] + i * g->direction + g->first * g->row;
        (void)dnl_execute(g->op, &args, frame->batch * frame->length, 0);
    }
}

/* Adds the stage for a parameter's rows from use->first on. use->from is the factor that they
 * multiplied, and use->to the gradient of the result. */
DNL_COLD static void dnl_add_rnn_gradient(dnl_setup *s, const dnl_recurrence *r,
                                          const dnl_matrix_use *use)
{
    const dnl_rnn_layer *l = &r->layer;
    int slot = l->gradient[use->weights];
    dnl_rnn_gradient *g = slot ? (dnl_rnn_gradient *)dnl_keep(s, sizeof *g) : NULL;
    if (!g)
        return;
    const dnl_tensor *tensor = &s->operands[slot].tensor;
    const dnl_sheet *factor = &r->sheets.sheet[use->from], *gradient = &r->sheets.sheet[use->to];
    int rows = tensor->rank - (use->from ? 2 : 1);
    int64_t batch = l->steps * l->batch, inputs = use->from ? factor->width : 1;
    dnl_inner_product_desc desc;
    DNL_CLEAR(desc);
    desc.pass = DNL_BACKWARD_WEIGHTS;
    desc.src = DNL_STRIDED(DNL_TENSOR(DNL_F32, batch, inputs), factor->row / 4, 1);
    desc.weights = DNL_STRIDED(DNL_TENSOR(tensor->type, use->count, inputs), tensor->strides[rows],
                               tensor->strides[tensor->rank - 1]);
    desc.dst = DNL_STRIDED(DNL_TENSOR(DNL_F32, batch, use->count), gradient->row / 4, 1);
    desc.dynamic = l->dynamic && batch > 0;
    desc.options = *s->options;
    desc.options.caller_scratch = true;
    desc.options.math =
        use->from && dnl_may_narrow(s, l, tensor->type) ? DNL_MATH_BF16 : DNL_MATH_STRICT;

    g->r = r;
    g->slot = slot;
    g->factor = use->from;
    g->gradient = use->to;
    g->first = use->first;
    g->row = dnl_byte_stride(tensor, rows);
    g->direction = dnl_byte_stride(tensor, rows - 1);
    g->op = dnl_inner_product(&desc, NULL);
    if (!g->op) { /* its descriptor is valid, so only memory can be lacking */
        s->op->arena.failed = true;
        return;
    }
    if (g->op->fallback)
        s->op->fallback = g->op->fallback;
    g->op->part = s->op->part;
    s->op->part = g->op;
    dnl_add_stage(s, dnl_run_rnn_gradient, g, DNL_NO_SLOT, (int64_t)g->op->info.scratch_bytes);
}

DNL_COLD static void dnl_add_rnn_gradients(dnl_setup *s, const dnl_recurrence *r)
{
    const dnl_rnn_layer *l = &r->layer;
    int64_t gates = l->gates * l->hidden, direct = dnl_rows_on_hidden(l);
    int recurrent = dnl_recurrent_gradient_sheet(l);
    const dnl_matrix_use uses[] = {
        {DNL_SHEET_INPUT, DNL_SHEET_DIFF_GATES, 0, DNL_RNN_WEIGHTS, 0, gates},
        {DNL_SHEET_OLD_HIDDEN, recurrent, 0, DNL_RNN_RECURRENT, 0, direct},
        {DNL_SHEET_INNER, recurrent, 0, DNL_RNN_RECURRENT, direct, gates - direct},
        {DNL_SHEET_INNER, DNL_SHEET_DIFF_PROJECTED, 0, DNL_RNN_PROJECTION, 0, l->width},
        {DNL_NO_SHEET, DNL_SHEET_DIFF_GATES, 0, DNL_RNN_BIAS, 0, gates},
        {DNL_NO_SHEET, recurrent, 0, DNL_RNN_RECURRENT_BIAS, 0, gates},
        {DNL_NO_SHEET, DNL_SHEET_DIFF_PEEPHOLES, 0, DNL_RNN_PEEPHOLES, 0, 3 * l->hidden},
    };
    for (int i = 0; i < DNL_COUNT(uses); i++)
        if (uses[i].count > 0)
            dnl_add_rnn_gradient(s, r, &uses[i]);
}

#endif
