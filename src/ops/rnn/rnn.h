/* dnl_rnn: lists the actions of each cell's step, and shares the walks among the threads. */
#ifndef DNL_OPS_RNN_RNN_H
#define DNL_OPS_RNN_RNN_H

#include "../contraction.h"
#include "../create.h"
#include "cells.h"
#include "gradients.h"

/* ---- Running --------------------------------------------------------------------------------- */

static dnl_status dnl_admit_rnn(const dnl_op *op, const dnl_args *args, const dnl_frame *frame)
{
    const dnl_rnn_args *rnn = args->rnn; /* never null in training, since it has the workspace */
    bool dynamic = op->max_batch != DNL_NOT_DYNAMIC;
    int64_t steps = dynamic ? frame->length : op->info.dst.shape[0];
    int64_t batch = dynamic ? frame->batch : op->info.dst.shape[1];
    for (int64_t i = 0; rnn && rnn->lengths && i < batch; i++)
        if (rnn->lengths[i] < 0 || rnn->lengths[i] > steps)
            return DNL_BAD_SIZE;
    size_t bytes = op->info.workspace_bytes;
    if (!rnn || bytes == 0)
        return DNL_OK;
    if (rnn->workspace_bytes < bytes)
        return DNL_SMALL_SCRATCH;
    bool meets = dnl_meets_a_tensor(op, frame, rnn->workspace, bytes, DNL_RNN_FIELD(workspace));
    return meets ? DNL_ALIASED : DNL_OK;
}

static void dnl_pack_live_matrix(void *context, int64_t task, int worker)
{
    const dnl_rnn_job *job = (const dnl_rnn_job *)context;
    const dnl_rnn_matrix *m = &job->r->matrices[dnl_next_digit(&task, job->r->matrix_count)];
    (void)worker;
    bool used = m != job->r->matrices || job->frame->call.slot[DNL_SLOT_DST];
    if (used && !m->packed && m->packed_bytes)
        dnl_pack_matrix(m, job->frame->call.slot[m->slot], job->frame->scratch + m->packed_offset,
                        task);
}

static int64_t dnl_rnn_tasks(const dnl_recurrence *r, int64_t batch)
{
    return dnl_div_up(batch, r->sheets.group) * (r->directions_apart ? r->layer.directions : 1);
}

/* Threads take whole walks, unless more of them could share a step. Failing both, they may share a
 * block's product. Their work must repay the bytes that then pass between cores: that product's
 * inputs and results, and the `fresh` weights that only the caller has in its cache. */
static int dnl_choose_walkers(dnl_rnn_job *job, int64_t tasks, int64_t fresh)
{
    const double passing = 0.5; /* cycles for a byte */
    const dnl_recurrence *r = job->r;
    double block = r->matrices[0].cycles_a_row, step = 0;
    double rows = (double)(job->steps * job->batch * r->layer.directions);
    DNL_ROLLED
    for (int i = 0; i < r->action_count; i++)
        step += r->actions[i].cycles_a_row;
    job->helpers = dnl_workers_for((block + step) * rows - passing * (double)fresh, r->workers);
    int walkers = (int)dnl_min(job->helpers, tasks);
    step *= (double)dnl_min(job->batch, r->sheets.group);
    if (walkers < dnl_shares_for(job, step, job->helpers))
        return 1;
    int64_t row = r->sheets.sheet[DNL_SHEET_INPUT].row + r->sheets.sheet[DNL_SHEET_GATES].row;
    if (walkers > 1 || block < passing * (double)row)
        job->helpers = 1;
    return walkers;
}

static void dnl_run_recurrence(const void *plan, const dnl_frame *frame)
{
    const dnl_recurrence *r = (const dnl_recurrence *)plan;
    const dnl_rnn_layer *l = &r->layer;
    dnl_rnn_job job = {r,
                       frame,
                       l->dynamic ? frame->length : l->steps,
                       l->dynamic ? frame->batch : l->batch,
                       (const int32_t *)(const void *)frame->call.slot[l->lengths],
                       dnl_rnn_workspace(l, frame),
                       1,
                       false};
    if (r->turn && job.steps == 1) {
        job.turned = dnl_atomic_load(r->turn);
        dnl_atomic_store(r->turn, !job.turned);
    }
    const double packed_a_cycle = 16; /* bytes */
    int packers = dnl_workers_for((double)r->packed_bytes / packed_a_cycle, r->workers);
    if (r->packed_bytes > 0)
        dnl_spread(frame, packers, (int64_t)r->matrix_count * l->directions, dnl_pack_live_matrix,
                   &job);
    int64_t tasks = dnl_rnn_tasks(r, job.batch);
    int64_t fresh = packers == 1 ? r->packed_bytes : 0;
    int walkers = r->workers > 1 ? dnl_choose_walkers(&job, tasks, fresh) : 1;
    dnl_spread(frame, walkers, tasks, dnl_rnn_task, &job);
}

/* ---- Actions --------------------------------------------------------------------------------- */

DNL_COLD static const dnl_rnn_matrix *dnl_add_matrix(dnl_setup *s, dnl_recurrence *r,
                                                     const dnl_matrix_use *use)
{
    dnl_rnn_matrix *m = &r->matrices[r->matrix_count++];
    dnl_build_matrix(s, &r->layer, &r->sheets, use, m);
    if (!m->packed) {
        m->packed_offset = r->packed_bytes;
        r->packed_bytes += m->directions * m->packed_bytes;
    }
    int64_t staged = m->stages ? dnl_packed_bytes(&m->rows, m->rows.lines) : 0;
    r->worker_bytes = dnl_max(r->worker_bytes, r->sheets.scratch_bytes + staged);
    return m;
}

static void dnl_then_multiply(dnl_setup *s, dnl_recurrence *r, const dnl_matrix_use *use)
{
    dnl_action *action = &r->actions[r->action_count++];
    action->matrix = dnl_add_matrix(s, r, use);
    action->cycles_a_row = action->matrix->cycles_a_row;
}

DNL_COLD static void dnl_then_map(dnl_setup *s, dnl_recurrence *r, dnl_cell_body *body,
                                  int64_t cols)
{
    dnl_action *action = &r->actions[r->action_count++];
    dnl_program program = dnl_new_program(s);
    dnl_cell_writer writer = {&program, &r->layer, &r->sheets};
    body(&writer);
    dnl_kernel_desc desc;
    DNL_CLEAR(desc);
    desc.method = DNL_METHOD_MAP;
    desc.rows = r->sheets.group;
    desc.cols = cols;
    desc.row_counts = desc.rows == 1 ? DNL_ROWS_EXACT : DNL_ROWS_ANY;
    desc.program = &program;
    for (int name = DNL_SHEET_HIDDEN; name < DNL_SHEETS; name++) {
        const dnl_sheet *sheet = &r->sheets.sheet[name];
        dnl_layout layout = {sheet->row, sheet->col, sheet->width == cols};
        desc.layout[name] = layout;
    }
    s->backend->build(s->backend, &desc, &action->map);
    action->cycles_a_row =
        dnl_cycles_a_lane_step * program.count * (double)dnl_div_up(cols, s->backend->lanes);
}

DNL_COLD static void dnl_add_forward_actions(dnl_setup *s, dnl_recurrence *r)
{
    const dnl_rnn_layer *l = &r->layer;
    int64_t gates = l->gates * l->hidden, direct = dnl_rows_on_hidden(l);
    int bias = dnl_parameter_sheet(DNL_RNN_BIAS);
    int other = dnl_parameter_sheet(DNL_RNN_RECURRENT_BIAS);
    dnl_matrix_use input = {DNL_SHEET_INPUT, DNL_SHEET_GATES, bias, DNL_RNN_WEIGHTS, 0, gates};
    dnl_matrix_use state = {DNL_SHEET_HIDDEN, DNL_SHEET_SUMS, other, DNL_RNN_RECURRENT, 0, direct};
    dnl_matrix_use reset = {DNL_SHEET_INNER,   DNL_SHEET_SUMS, other,
                            DNL_RNN_RECURRENT, direct,         l->hidden};
    dnl_matrix_use project = {DNL_SHEET_INNER, DNL_SHEET_HIDDEN, 0, DNL_RNN_PROJECTION, 0,
                              l->width};

    dnl_add_matrix(s, r, &input);
    if (l->training)
        dnl_then_map(s, r, dnl_save_hidden, l->width);
    dnl_then_multiply(s, r, &state);
    r->before_cell = r->action_count;
    if (4 * gates * (l->inputs + l->width) > s->backend->cpu->l1_bytes)
        r->turn = (dnl_atomic *)dnl_keep(s, DNL_CACHE_LINE); /* threads only read the other lines */
    if (l->reset_first) {
        dnl_then_map(s, r, dnl_gru_reset, l->hidden);
        dnl_then_multiply(s, r, &reset);
    }
    dnl_then_map(s, r,
                 l->cell == DNL_CELL_LSTM  ? dnl_lstm_cell
                 : l->reset_first          ? dnl_gru_after_reset
                 : l->cell == DNL_CELL_GRU ? dnl_gru_cell
                                           : dnl_plain_cell,
                 l->hidden);
    if (l->has_projection) {
        dnl_then_multiply(s, r, &project);
        dnl_then_map(s, r, dnl_output_hidden, l->width);
    }
}

DNL_COLD static void dnl_add_backward_actions(dnl_setup *s, dnl_recurrence *r)
{
    const dnl_rnn_layer *l = &r->layer;
    int64_t gates = l->gates * l->hidden, direct = dnl_rows_on_hidden(l);
    int from = dnl_recurrent_gradient_sheet(l);
    int bypass = l->cell == DNL_CELL_GRU ? DNL_SHEET_CELL : 0;
    dnl_matrix_use input = {
        DNL_SHEET_DIFF_GATES, DNL_SHEET_DIFF_INPUT, 0, DNL_RNN_WEIGHTS, 0, gates};
    dnl_matrix_use state = {from, DNL_SHEET_HIDDEN, bypass, DNL_RNN_RECURRENT, 0, direct};
    dnl_matrix_use reset = {from, DNL_SHEET_SUMS, 0, DNL_RNN_RECURRENT, direct, l->hidden};
    dnl_matrix_use project = {
        DNL_SHEET_DIFF_PROJECTED, DNL_SHEET_SUMS, 0, DNL_RNN_PROJECTION, 0, l->width};

    dnl_add_matrix(s, r, &input);
    if (l->has_projection) {
        dnl_then_map(s, r, dnl_projection_back, l->width);
        dnl_then_multiply(s, r, &project);
    }
    dnl_then_map(s, r,
                 l->cell == DNL_CELL_LSTM  ? dnl_lstm_cell_back
                 : l->cell == DNL_CELL_GRU ? dnl_gru_cell_back
                                           : dnl_plain_cell_back,
                 l->hidden);
    if (l->reset_first) {
        dnl_then_multiply(s, r, &reset);
        dnl_then_map(s, r, dnl_gru_reset_back, l->hidden);
    }
    dnl_then_multiply(s, r, &state);
}

/* ---- Creating -------------------------------------------------------------------------------- */

/* Where the two directions share a tensor's elements, the second adds to what the first wrote. */
DNL_COLD static void dnl_build_ferry(dnl_setup *s, const dnl_recurrence *r, int slot, int name,
                                     dnl_ferry *f)
{
    const dnl_tensor *tensor = &s->operands[slot].held;
    const dnl_sheet *sheet = &r->sheets.sheet[name];
    f->slot = slot;
    f->sheet = name;
    f->scatters = slot == DNL_SLOT_DST;
    f->abreast = r->sheets.group > r->sheets.block;
    f->time = dnl_byte_stride(tensor, 0);
    f->sequence = dnl_byte_stride(tensor, 1);
    f->direction = r->layer.direction == DNL_BOTH_CONCATENATED && name == DNL_SHEET_OUTPUT
                       ? sheet->width * dnl_byte_stride(tensor, 2)
                       : 0;
    dnl_post sum = dnl_sum(1);
    for (int i = 0; i < r->layer.directions; i++) {
        dnl_type from = f->scatters ? DNL_F32 : tensor->type;
        dnl_output out = dnl_plain_output(s, from, f->scatters ? tensor->type : DNL_F32);
        out.post[0] = f->scatters && i == 1 && !r->directions_apart ? &sum : NULL;
        dnl_program program = dnl_new_program(s);
        dnl_write_output(&program, &out, dnl_lane_load(&program, dnl_place_of(DNL_SLOT_A, from)));
        int64_t step = dnl_runs_reversed(&r->layer, i) ? -f->time : f->time;
        dnl_layout user = {f->abreast ? f->sequence : step, dnl_byte_stride(tensor, 2), false};
        dnl_layout own = {(f->abreast ? 1 : r->sheets.group) * sheet->row, 4, true};
        dnl_kernel_desc desc;
        DNL_CLEAR(desc);
        desc.method = DNL_METHOD_MAP;
        desc.rows = dnl_max(r->sheets.group, r->sheets.block);
        desc.cols = sheet->width;
        desc.program = &program;
        desc.layout[DNL_SLOT_A] = f->scatters ? own : user;
        desc.layout[DNL_SLOT_DST] = f->scatters ? user : own;
        s->backend->build(s->backend, &desc, &f->kernels[i]);
    }
}

DNL_COLD static void dnl_list_used_sheets(dnl_recurrence *r)
{
    for (int moves = 1; moves >= 0; moves--) {
        r->moving = r->used_count;
        for (int name = DNL_SHEET_HIDDEN; name < DNL_SHEETS; name++) {
            dnl_sheet_span span = r->sheets.sheet[name].span;
            if (span != DNL_UNUSED && (span == DNL_ONE_BLOCK || span == DNL_EVERY_STEP) == moves)
                r->used[r->used_count++] = name;
        }
    }
}

/* It tells of the product with the recurrent weights. */
static void dnl_report_recurrence(dnl_info *info, const dnl_recurrence *r, int64_t tasks)
{
    const dnl_rnn_matrix *step = &r->matrices[r->layer.backward ? r->matrix_count - 1 : 1];
    dnl_plan plan = step->plan;
    plan.mc = r->sheets.group;
    plan.nc = step->strip_cols;
    plan.kc = r->layer.backward ? dnl_rows_on_hidden(&r->layer) : r->layer.width;
    plan.splits = 1;
    dnl_report_plan(info, &plan, tasks);
}

DNL_COLD static bool dnl_rnn_recipe(dnl_setup *s, const void *desc)
{
    dnl_op *op = s->op;
    dnl_recurrence *r = (dnl_recurrence *)dnl_keep(s, sizeof *r);
    dnl_rnn_layer *l = r ? &r->layer : NULL;
    if (!r || !dnl_add_rnn_layer(s, (const dnl_rnn_desc *)desc, l) ||
        !dnl_plan_sheets(s, l, &r->sheets))
        return false;
    if (l->dynamic) {
        op->max_batch = l->batch;
        op->max_length = l->steps;
    }
    if (l->training) {
        op->info.workspace_bytes = (size_t)r->sheets.workspace_bytes + DNL_CACHE_LINE - 1;
        /* A column, so that dnl_part_in_use takes it whole. */
        dnl_tensor workspace = DNL_TENSOR(DNL_U8, op->info.workspace_bytes, 1);
        l->workspace = dnl_add_tensor(s, &workspace, DNL_RNN_FIELD(workspace));
        s->operands[l->workspace].output = true;
    } else {
        dnl_add_absent(s, DNL_RNN_FIELD(workspace));
    }
    op->admit = dnl_admit_rnn;
    r->workers = s->workers;
    r->directions_apart = l->direction == DNL_BOTH_CONCATENATED && !l->backward;
    dnl_list_used_sheets(r);
    dnl_build_ferry(s, r, l->read, l->backward ? DNL_SHEET_OUTPUT : DNL_SHEET_INPUT, &r->gather);
    dnl_build_ferry(s, r, DNL_SLOT_DST, l->backward ? DNL_SHEET_DIFF_INPUT : DNL_SHEET_OUTPUT,
                    &r->scatter);
    if (l->backward)
        dnl_add_backward_actions(s, r);
    else
        dnl_add_forward_actions(s, r);

    int64_t tasks = dnl_rnn_tasks(r, l->batch);
    dnl_add_stage(s, dnl_run_recurrence, r, DNL_NO_SLOT,
                  r->packed_bytes + dnl_min(tasks, r->workers) * r->worker_bytes);
    if (l->backward)
        dnl_add_rnn_gradients(s, r);

    dnl_report_recurrence(&op->info, r, tasks);
    return true;
}

DNNL_LITE_API dnl_op *dnl_rnn(const dnl_rnn_desc *desc, dnl_error *error)
{
    return dnl_create("rnn", dnl_rnn_recipe, desc, desc ? &desc->options : NULL, error);
}

#endif
