/* Where a recurrent layer keeps its vectors, and how it cuts up the batch and the steps.
 *
 * The batch is cut into groups of sequences, which go through their steps independently, a block of
 * steps at a time. Each kind of vector has a sheet, with a row of f32 for each sequence:
 *
 *     for one step     | s0 s1 s2 |                                       in scratch
 *     for a block      | s0 s1 s2 | s0 s1 s2 | ...                        in scratch
 *     for every step   | s0 s1 s2 | s0 s1 s2 | ... | s3 s4 | s3 s4 | ...  in the workspace
 *
 * So many steps are one matrix. Steps count from where a sequence starts, which makes both
 * directions look alike. Nothing here depends on the threads, so neither do a result's bits; and
 * nothing in the workspace depends on the pass or the back end. */
#ifndef DNL_OPS_RNN_SHEETS_H
#define DNL_OPS_RNN_SHEETS_H

#include "../blocks.h"
#include "layer.h"

/* A sheet's number is also its slot in the cell's kernels. */
typedef enum dnl_sheet_name {
    DNL_NO_SHEET,
    /* In the backward pass, the first three hold gradients. */
    DNL_SHEET_HIDDEN = DNL_SLOT_FREE,
    DNL_SHEET_CELL,   /* backward in a GRU: the part of h's gradient that passes by the weights */
    DNL_SHEET_OUTPUT, /* h, on its way to dst */
    DNL_SHEET_SUMS,   /* what a step's product hands to the cell */
    DNL_SHEET_INPUT,
    DNL_SHEET_GATES, /* W x; in training, the cell replaces it by the gates */
    DNL_SHEET_INNER, /* o tanh(c) before a projection, a GRU's r h, or its candidate's R h */
    DNL_SHEET_OLD_HIDDEN,
    DNL_SHEET_OLD_CELL,
    DNL_SHEET_DIFF_GATES,     /* the gradient of W x */
    DNL_SHEET_DIFF_RECURRENT, /* and of R h, where that differs */
    DNL_SHEET_DIFF_PEEPHOLES, /* one step's share */
    DNL_SHEET_DIFF_PROJECTED,
    DNL_SHEET_DIFF_INPUT,
    DNL_SHEET_PARAMETERS, /* from here on, by dnl_rnn_parameter: one row that all sequences share */
    DNL_SHEETS = DNL_SHEET_PARAMETERS + (int)DNL_RNN_PARAMETERS
} dnl_sheet_name;

typedef char dnl_sheets_fit_in_slots[(int)DNL_SHEETS <= (int)DNL_MAX_SLOTS ? 1 : -1];

typedef enum dnl_sheet_span {
    DNL_UNUSED,
    DNL_ONE_STEP,
    DNL_ONE_BLOCK,
    DNL_EVERY_STEP,
    DNL_SHARED_ROW
} dnl_sheet_span;

typedef struct dnl_sheet {
    dnl_sheet_span span;
    dnl_type type;
    int64_t width;
    int64_t row, col, direction; /* strides in bytes */
    int64_t offset;              /* in a worker's scratch, or in the workspace */
} dnl_sheet;

typedef struct dnl_sheets {
    dnl_sheet sheet[DNL_SHEETS];
    int64_t group, block; /* the most sequences in a group, and steps in a block */
    bool equal_groups;    /* in every run */
    int64_t scratch_bytes, workspace_bytes;
    /* The sheets that the backward cell would find outside L2, and their bytes for a sequence. */
    int cold[DNL_SHEETS], cold_count;
    int64_t cold_bytes;
} dnl_sheets;

static inline int dnl_parameter_sheet(int parameter)
{
    return (int)DNL_SHEET_PARAMETERS + parameter;
}

/* R h has the gradient of W x, unless a reset gate comes between them. */
static inline int dnl_recurrent_gradient_sheet(const dnl_rnn_layer *l)
{
    return l->cell == DNL_CELL_GRU && !l->reset_first ? DNL_SHEET_DIFF_RECURRENT
                                                      : DNL_SHEET_DIFF_GATES;
}

/* Rows are an odd number of cache lines apart, so that neighbours fall in different sets. */
static void dnl_use_sheet(dnl_sheets *sheets, int name, bool used, dnl_sheet_span span,
                          int64_t width)
{
    dnl_sheet sheet = {span, DNL_F32, width, dnl_odd_lines(4 * width), 4, 0, 0};
    if (used)
        sheets->sheet[name] = sheet;
}

DNL_COLD static void dnl_list_sheets(const dnl_setup *s, const dnl_rnn_layer *l, dnl_sheets *t)
{
    bool lstm = l->cell == DNL_CELL_LSTM, gru = l->cell == DNL_CELL_GRU, training = l->training;
    int64_t hidden = l->hidden, gates = l->gates * hidden;
    dnl_sheet_span saved_block = training ? DNL_EVERY_STEP : DNL_ONE_BLOCK;
    dnl_use_sheet(t, DNL_SHEET_HIDDEN, true, DNL_ONE_STEP, l->width);
    dnl_use_sheet(t, DNL_SHEET_CELL, lstm || (gru && l->backward), DNL_ONE_STEP, hidden);
    dnl_use_sheet(t, DNL_SHEET_OUTPUT, true, DNL_ONE_BLOCK, l->width);
    dnl_use_sheet(t, DNL_SHEET_SUMS, true, DNL_ONE_STEP, l->backward ? hidden : gates);
    dnl_use_sheet(t, DNL_SHEET_INPUT, true, saved_block, l->inputs);
    dnl_use_sheet(t, DNL_SHEET_GATES, true, saved_block, gates);
    dnl_use_sheet(t, DNL_SHEET_INNER, l->has_projection || l->reset_first || (gru && training),
                  training ? DNL_EVERY_STEP : DNL_ONE_STEP, hidden);
    dnl_use_sheet(t, DNL_SHEET_OLD_HIDDEN, training, DNL_EVERY_STEP, l->width);
    dnl_use_sheet(t, DNL_SHEET_OLD_CELL, training && lstm, DNL_EVERY_STEP, hidden);
    dnl_use_sheet(t, DNL_SHEET_DIFF_GATES, training, DNL_EVERY_STEP, gates);
    dnl_use_sheet(t, DNL_SHEET_DIFF_RECURRENT, training && gru && !l->reset_first, DNL_EVERY_STEP,
                  gates);
    dnl_use_sheet(t, DNL_SHEET_DIFF_PEEPHOLES, training && l->has_peepholes, DNL_EVERY_STEP,
                  3 * hidden);
    dnl_use_sheet(t, DNL_SHEET_DIFF_PROJECTED, training && l->has_projection, DNL_EVERY_STEP,
                  l->width);
    dnl_use_sheet(t, DNL_SHEET_DIFF_INPUT, l->backward, DNL_ONE_BLOCK, l->inputs);

    for (int i = DNL_RNN_PEEPHOLES; i < DNL_RNN_PARAMETERS; i++) {
        if (!l->parameter[i])
            continue;
        const dnl_tensor *held = &s->operands[l->parameter[i]].held;
        dnl_sheet *sheet = &t->sheet[dnl_parameter_sheet(i)];
        sheet->span = DNL_SHARED_ROW;
        sheet->type = held->type;
        sheet->col = dnl_byte_stride(held, held->rank - 1);
        sheet->direction = dnl_byte_stride(held, held->rank - 2);
    }
}

/* Each group reads all the recurrent weights at each step. While those stay in L2 that is free, and
 * a batch makes an even number of groups, so that two threads need never meet. Otherwise large
 * groups are best, and threads share each step's columns. */
DNL_COLD static int64_t dnl_choose_group(const dnl_cpu *cpu, const dnl_rnn_layer *l)
{
    enum { SMALL_GROUP = 32, LARGE_GROUP = 128 };
    int64_t batch = dnl_max(l->batch, 1), weights = 4 * l->hidden * l->gates * l->width;
    int64_t room = cpu->l2_bytes * 7 / 8; /* the rest is for one step's sheets */
    if (weights > room)
        return dnl_even_block(batch, LARGE_GROUP, 1);
    /* L2 can feed four rows of multiplies. A matrix unit wants more, and so does a step so short
     * that its latency shows beside the input's product. */
    bool brief =
        weights < cpu->l1_bytes / 2 && 4 * l->hidden * l->gates * l->inputs < 2 * cpu->l1_bytes;
    int64_t fewest_rows = l->type == DNL_BF16 || brief ? 8 : 4;
    if (batch / 2 < fewest_rows)
        return batch;
    return dnl_block_for_count(batch, dnl_round_up(dnl_div_up(batch, SMALL_GROUP), 2), 1);
}

/* A block stays in the cache that holds the weights. If none does, each block fetches them again,
 * so it should be long. */
DNL_COLD static int64_t dnl_choose_block(const dnl_cpu *cpu, const dnl_rnn_layer *l, int64_t group)
{
    enum { FEWEST_ROWS = 24, ROWS_BEYOND_L2 = 256 };
    int64_t gates = l->gates * l->hidden, weights = 4 * gates * (l->inputs + l->width);
    /* A cache holds the weights if they leave a quarter of it for the block. */
    bool in_l1 = weights <= cpu->l1_bytes * 3 / 4, in_l2 = weights <= cpu->l2_bytes * 3 / 4;
    int64_t room = in_l1 ? cpu->l1_bytes / 4 : cpu->l2_bytes / 8;
    int64_t row_bytes = 4 * (l->inputs + gates + l->width);
    int64_t rows = in_l2 ? dnl_max(room / row_bytes, FEWEST_ROWS) : (int64_t)ROWS_BEYOND_L2;
    return dnl_even_block(dnl_max(l->steps, 1), rows / group, 1);
}

DNL_COLD static void dnl_list_cold_sheets(const dnl_rnn_layer *l, dnl_sheets *t)
{
    enum { FEWEST_ROWS = 4 }; /* with fewer, a product has no loads to spare for fetching them */
    if (t->group < FEWEST_ROWS)
        return;
    for (int name = DNL_SHEET_GATES; name < DNL_SHEET_PARAMETERS; name++) {
        bool only_gru = name == DNL_SHEET_INNER || name == DNL_SHEET_OLD_HIDDEN;
        if (t->sheet[name].span == DNL_EVERY_STEP && (!only_gru || l->cell == DNL_CELL_GRU)) {
            t->cold[t->cold_count++] = name;
            t->cold_bytes += t->sheet[name].row;
        }
    }
}

DNL_COLD static bool dnl_plan_sheets(dnl_setup *s, const dnl_rnn_layer *l, dnl_sheets *t)
{
    dnl_list_sheets(s, l, t);
    t->group = dnl_choose_group(s->backend->cpu, l);
    t->block = dnl_choose_block(s->backend->cpu, l, t->group);
    t->equal_groups = t->group == 1 || (!l->dynamic && l->batch % t->group == 0);
    for (int name = DNL_SHEET_HIDDEN; name < DNL_SHEET_PARAMETERS; name++) {
        dnl_sheet *sheet = &t->sheet[name];
        if (sheet->span != DNL_EVERY_STEP) {
            sheet->offset = t->scratch_bytes;
            t->scratch_bytes +=
                t->group * (sheet->span == DNL_ONE_BLOCK ? t->block : 1) * sheet->row;
            continue;
        }
        if (l->steps * l->batch > DNL_MAX_ELEMENTS / DNL_SHEETS / sheet->row)
            return DNL_REFUSE(s, "the workspace for %lld steps of a batch of %lld is too large",
                              (long long)l->steps, (long long)l->batch);
        sheet->offset = t->workspace_bytes;
        sheet->direction = l->steps * l->batch * sheet->row;
        t->workspace_bytes += l->directions * sheet->direction;
    }
    if (l->backward && t->workspace_bytes > s->backend->cpu->l2_bytes)
        dnl_list_cold_sheets(l, t);
    return true;
}

#endif
