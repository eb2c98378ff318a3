/* Takes one group of sequences through its steps, in one direction. Both passes are the same loops,
 * which the backward one runs from the last step to the first:
 *
 *     for each block of steps
 *         gather src                                gather diff_dst
 *         multiply by the weights
 *         for each step: its actions                for each step: its actions
 *                                                   multiply by the weights
 *         scatter to dst                            scatter to diff_src
 *
 * A sequence that has ended goes on from zeros, which keeps what it adds to any gradient zero. */
#ifndef DNL_OPS_RNN_WALK_H
#define DNL_OPS_RNN_WALK_H

#include "matrix.h"

enum { DNL_MAX_RNN_MATRICES = 3, DNL_MAX_ACTIONS = 5 };

/* The cycles of one step that repay another thread, which is awake from the step before. */
static const double dnl_cycles_a_share = 3000;

/* A part of a step: a product, or else a map over the sheets. */
typedef struct dnl_action {
    const dnl_rnn_matrix *matrix;
    dnl_kernel map;
    double cycles_a_row;
} dnl_action;

/* Copies between a user's tensor and a sheet. */
typedef struct dnl_ferry {
    dnl_kernel kernels[2]; /* for each direction */
    int slot, sheet;
    bool scatters;
    bool abreast; /* the kernels' rows are the sequences at one step, not the steps of a sequence */
    int64_t time, sequence, direction; /* the tensor's strides */
} dnl_ferry;

typedef struct dnl_recurrence {
    dnl_rnn_layer layer;
    dnl_sheets sheets;
    dnl_ferry gather, scatter;
    dnl_action actions[DNL_MAX_ACTIONS];
    int action_count, matrix_count;
    int before_cell; /* forward: the first actions, which do not need W x */
    /* Flips at each run of a single step. It is null if that would gain nothing. */
    dnl_atomic *turn;
    /* The sheets in use, of which the first `moving` have a row for each step. */
    int used[DNL_SHEETS], used_count, moving;
    /* Scratch: the live matrices, then each worker's sheets and its room to stage one. */
    int64_t packed_bytes, worker_bytes;
    int workers;
    bool directions_apart; /* they write different memory, and so are separate tasks */
    dnl_rnn_matrix matrices[DNL_MAX_RNN_MATRICES]; /* the first takes whole blocks */
} dnl_recurrence;

typedef struct dnl_rnn_job {
    const dnl_recurrence *r;
    const dnl_frame *frame;
    int64_t steps, batch;
    const int32_t *lengths;
    char *workspace;
    int helpers; /* the workers that may share one step */
    bool turned; /* it is a single step, and reads the weights from last to first */
} dnl_rnn_job;

/* A tiny cell's step takes some hundred cycles, so whatever can be is worked out before the first.
 * Of an action's operands, only the sheet in slot A may move from step to step. */
typedef struct dnl_ready_action {
    const dnl_kernel *kernel; /* null unless one call does it all */
    dnl_call *call;
    dnl_matrix_term from;
    int shares;
} dnl_ready_action;

typedef struct dnl_rnn_walk {
    const dnl_recurrence *r;
    const dnl_rnn_job *job;
    int64_t direction, first; /* the group's first sequence */
    int64_t step;
    char *scratch;
    dnl_call call; /* its rows are the group's, and its slots the sheets at the current step */
    dnl_ready_action ready[DNL_MAX_ACTIONS];
    dnl_call products[DNL_MAX_RNN_MATRICES];
} dnl_rnn_walk;

static inline bool dnl_runs_reversed(const dnl_rnn_layer *l, int64_t direction)
{
    return direction == 1 || l->direction == DNL_REVERSED;
}

static inline int64_t dnl_length_of(const dnl_rnn_walk *w, int64_t row)
{
    return w->job->lengths ? w->job->lengths[w->first + row] : w->job->steps;
}

/* ---- Actions --------------------------------------------------------------------------------- */

static inline int dnl_shares_for(const dnl_rnn_job *job, double cycles, int64_t most)
{
    if (job->helpers == 1)
        return 1;
    most = dnl_min(job->helpers, most);
    return (int)dnl_max(dnl_min((int64_t)(cycles / dnl_cycles_a_share), most), 1);
}

/* Sets up the call for a matrix's first strip, on the sheets as they now are. */
static dnl_ready_action dnl_ready_product(dnl_rnn_walk *w, const dnl_rnn_matrix *m, int64_t rows)
{
    dnl_call *call = &w->products[m - w->r->matrices];
    call->rows = rows;
    for (int slot = 0; slot < DNL_MATRIX_SLOTS; slot++)
        call->slot[slot] =
            m->term[slot].sheet ? w->call.slot[m->term[slot].sheet] + m->term[slot].offset : NULL;
    call->slot[DNL_SLOT_B] = dnl_find_matrix(m, w->job->frame, w->direction);
    dnl_ready_action ready = {m->strips == 1 && !m->stages && !m->warms ? &m->kernels[1] : NULL,
                              call, m->term[DNL_SLOT_A],
                              dnl_shares_for(w->job, m->cycles_a_row * (double)rows, m->strips)};
    return ready;
}

static void dnl_ready_actions(dnl_rnn_walk *w)
{
    int64_t rows = w->call.rows;
    for (int i = 0; i < w->r->action_count; i++) {
        const dnl_action *action = &w->r->actions[i];
        int shares = dnl_shares_for(w->job, action->cycles_a_row * (double)rows, rows);
        dnl_ready_action map = {
            shares == 1 ? &action->map : NULL, &w->call, {DNL_SHEET_HIDDEN, 0, 0}, shares};
        w->ready[i] = action->matrix ? dnl_ready_product(w, action->matrix, rows) : map;
    }
}

/* The backward cell waits for the workspace, and a product does not. So a step's product fetches
 * what the next cell will need. This gives the first of so many parts of that. */
static int dnl_list_cold_rows(const dnl_rnn_walk *w, int64_t parts, dnl_region *cold)
{
    const dnl_sheets *sheets = &w->r->sheets;
    int count = w->step > 0 ? sheets->cold_count : 0;
    for (int i = 0; i < count; i++) {
        int64_t bytes = w->call.rows * sheets->sheet[sheets->cold[i]].row;
        dnl_region region = {w->call.slot[sheets->cold[i]] - bytes, bytes / parts, 0, 1};
        cold[i] = region;
    }
    return count;
}

static void dnl_multiply_sheet(const dnl_rnn_walk *w, const dnl_rnn_matrix *m,
                               const dnl_ready_action *ready, bool descending)
{
    dnl_call *call = ready->call;
    if (m->stages) {
        char *staged = w->scratch + w->r->sheets.scratch_bytes;
        dnl_pack(&m->rows, call->slot[DNL_SLOT_A], staged, call->rows, m->rows.k);
        call->slot[DNL_SLOT_A] = staged;
    }
    dnl_region cold[DNL_SHEETS];
    dnl_matrix_job job = {m,          call, ready->shares,
                          descending, cold, m->warms ? dnl_list_cold_rows(w, m->strips, cold) : 0};
    dnl_spread(w->job->frame, job.shares, job.shares, dnl_multiply_share, &job);
}

/* The product with the input's weights, for a block of steps. */
static void dnl_multiply_block(dnl_rnn_walk *w, int64_t steps)
{
    dnl_ready_action ready = dnl_ready_product(w, w->r->matrices, steps * w->call.rows);
    if (ready.kernel)
        dnl_call_kernel(ready.kernel, ready.call);
    else
        dnl_multiply_sheet(w, w->r->matrices, &ready, w->job->turned);
}

typedef struct dnl_cell_job {
    const dnl_rnn_walk *walk;
    const dnl_kernel *map;
    int shares;
} dnl_cell_job;

static void dnl_cell_share(void *context, int64_t share, int worker)
{
    const dnl_cell_job *job = (const dnl_cell_job *)context;
    const dnl_recurrence *r = job->walk->r;
    const dnl_call *whole = &job->walk->call;
    int64_t first = whole->rows * share / job->shares;
    dnl_call call;
    (void)worker;
    call.rows = whole->rows * (share + 1) / job->shares - first;
    DNL_ROLLED
    for (int i = 0; i < r->used_count; i++)
        call.slot[r->used[i]] = whole->slot[r->used[i]] + first * r->sheets.sheet[r->used[i]].row;
    dnl_call_kernel(job->map, &call);
}

static void dnl_take_large_action(const dnl_rnn_walk *w, int index, bool descending)
{
    const dnl_action *action = &w->r->actions[index];
    dnl_cell_job job = {w, &action->map, w->ready[index].shares};
    if (action->matrix)
        dnl_multiply_sheet(w, action->matrix, &w->ready[index], descending);
    else
        dnl_spread(w->job->frame, job.shares, job.shares, dnl_cell_share, &job);
}

static inline void dnl_take_actions(dnl_rnn_walk *w, int first, int end, bool descending)
{
    for (int i = first; i < end; i++) {
        const dnl_ready_action *ready = &w->ready[i];
        ready->call->slot[DNL_SLOT_A] = w->call.slot[ready->from.sheet] + ready->from.offset;
        if (ready->kernel)
            dnl_call_kernel(ready->kernel, ready->call);
        else
            dnl_take_large_action(w, i, descending);
    }
}

/* ---- The user's tensors ---------------------------------------------------------------------- */

typedef enum dnl_state_move { DNL_CLEAR_STATE, DNL_TAKE_STATE, DNL_GIVE_STATE } dnl_state_move;

static inline void dnl_move_state(const dnl_rnn_walk *w, int64_t row, dnl_state_move move)
{
    const dnl_rnn_layer *l = &w->r->layer;
    int64_t index = w->direction * l->batch + w->first + row;
    for (int i = 0; i < 2 && l->taken[i]; i++) {
        const dnl_sheet *sheet = &w->r->sheets.sheet[DNL_SHEET_HIDDEN + i];
        char *own = w->call.slot[DNL_SHEET_HIDDEN + i] + row * sheet->row;
        char *user = w->job->frame->call.slot[move == DNL_GIVE_STATE ? l->given[i] : l->taken[i]];
        int64_t bytes = 4 * sheet->width;
        if (move == DNL_CLEAR_STATE)
            memset(own, 0, (size_t)sheet->row);
        else if (user && move == DNL_TAKE_STATE)
            memcpy(own, user + index * bytes, (size_t)bytes);
        else if (user)
            memcpy(user + index * bytes, own, (size_t)bytes);
    }
}

/* Starts and ends sequences at the boundary before step `at`. `opens` if it is the walk's first. */
static void dnl_cross_boundary(const dnl_rnn_walk *w, int64_t at, bool opens)
{
    bool backward = w->r->layer.backward;
    for (int64_t row = 0; row < w->call.rows; row++) {
        int64_t length = dnl_length_of(w, row);
        if (opens)
            dnl_move_state(w, row, DNL_CLEAR_STATE);
        if (at == (backward ? length : 0))
            dnl_move_state(w, row, DNL_TAKE_STATE);
        if (at == (backward ? 0 : length))
            dnl_move_state(w, row, DNL_GIVE_STATE);
        if (!backward && at >= length && at < w->job->steps)
            dnl_move_state(w, row, DNL_CLEAR_STATE);
    }
}

/* The sequences that each call moves. Those with lengths of their own go one by one. */
static inline int64_t dnl_ferry_load(const dnl_rnn_walk *w, const dnl_ferry *f)
{
    return f->abreast && !w->job->lengths ? w->call.rows : 1;
}

/* Copies `count` steps of one load. A kernel that goes along the steps expects them a whole group
 * apart in the sheet, so a smaller group takes a call for each. */
static void dnl_ferry_steps(const dnl_rnn_walk *w, const dnl_ferry *f, char *own, char *user,
                            int64_t count)
{
    int64_t own_step = w->call.rows * w->r->sheets.sheet[f->sheet].row;
    int64_t user_step = dnl_runs_reversed(&w->r->layer, w->direction) ? -f->time : f->time;
    dnl_call call;
    int64_t steps = !f->abreast && w->call.rows == w->r->sheets.group ? count : 1;
    call.rows = steps * dnl_ferry_load(w, f);
    for (int64_t i = 0; i < count; i += steps) {
        call.slot[f->scatters ? DNL_SLOT_A : DNL_SLOT_DST] = own + i * own_step;
        call.slot[f->scatters ? DNL_SLOT_DST : DNL_SLOT_A] = user + i * user_step;
        dnl_call_kernel(&f->kernels[w->direction], &call);
    }
}

/* Moves a block. The steps after a sequence's end are zeros, and go to the times after it. */
static void dnl_ferry_block(const dnl_rnn_walk *w, const dnl_ferry *f, int64_t first, int64_t end)
{
    bool reversed = dnl_runs_reversed(&w->r->layer, w->direction);
    int64_t row_bytes = w->r->sheets.sheet[f->sheet].row, step_bytes = w->call.rows * row_bytes;
    char *tensor = w->job->frame->call.slot[f->slot] + w->direction * f->direction;
    for (int64_t row = 0; row < w->call.rows; row += dnl_ferry_load(w, f)) {
        int64_t length = dnl_length_of(w, row), cut = dnl_min(dnl_max(length, first), end);
        char *own = w->call.slot[f->sheet] + row * row_bytes;
        char *user = tensor + (w->first + row) * f->sequence;
        if (cut > first)
            dnl_ferry_steps(w, f, own, user + (reversed ? length - 1 - first : first) * f->time,
                            cut - first);
        DNL_ROLLED
        for (int64_t step = cut; step < end; step++)
            memset(own + (step - first) * step_bytes, 0, (size_t)row_bytes);
        if (f->scatters && cut < end)
            dnl_ferry_steps(w, f, own + (cut - first) * step_bytes,
                            user + (reversed ? w->job->steps + length - 1 - cut : cut) * f->time,
                            end - cut);
    }
}

/* ---- Blocks ---------------------------------------------------------------------------------- */

/* Points the sheets at the first step of a block. */
static void dnl_aim_sheets(dnl_rnn_walk *w, int64_t step)
{
    const dnl_recurrence *r = w->r;
    w->step = step;
    DNL_ROLLED
    for (int i = 0; i < r->used_count; i++) {
        int name = r->used[i];
        const dnl_sheet *sheet = &r->sheets.sheet[name];
        char *start = w->scratch;
        if (sheet->span == DNL_SHARED_ROW)
            start = w->job->frame->call.slot[r->layer.parameter[name - DNL_SHEET_PARAMETERS]];
        if (sheet->span == DNL_EVERY_STEP)
            start =
                w->job->workspace + (w->first * w->job->steps + step * w->call.rows) * sheet->row;
        w->call.slot[name] = start + sheet->offset + w->direction * sheet->direction;
    }
}

static inline void dnl_advance_sheets(dnl_rnn_walk *w, int64_t steps)
{
    const dnl_recurrence *r = w->r;
    w->step += steps;
    DNL_ROLLED
    for (int i = 0; i < r->moving; i++)
        w->call.slot[r->used[i]] += steps * w->call.rows * r->sheets.sheet[r->used[i]].row;
}

/* In a run of a single step, R h need not follow W x. Every other run puts it first, and so starts
 * with the weights that the run before left in the cache. */
static void dnl_forward_block(dnl_rnn_walk *w, int64_t first, int64_t end)
{
    const dnl_recurrence *r = w->r;
    int early = w->job->turned ? r->before_cell : 0;
    dnl_ferry_block(w, &r->gather, first, end);
    if (first == 0)
        dnl_cross_boundary(w, 0, true);
    dnl_take_actions(w, 0, early, true);
    dnl_multiply_block(w, end - first);
    for (int64_t step = first; step < end; step++) {
        if (step > 0 && w->job->lengths)
            dnl_cross_boundary(w, step, false);
        dnl_take_actions(w, early, r->action_count, step & 1);
        dnl_advance_sheets(w, 1);
    }
    dnl_advance_sheets(w, first - end);
    dnl_ferry_block(w, &r->scatter, first, end);
}

static void dnl_backward_block(dnl_rnn_walk *w, int64_t first, int64_t end)
{
    const dnl_recurrence *r = w->r;
    dnl_ferry_block(w, &r->gather, first, end);
    dnl_advance_sheets(w, end - first);
    for (int64_t step = end; step > first; step--) {
        if (step == w->job->steps || w->job->lengths)
            dnl_cross_boundary(w, step, step == w->job->steps);
        dnl_advance_sheets(w, -1);
        dnl_take_actions(w, 0, r->action_count, step & 1);
    }
    if (w->job->frame->call.slot[DNL_SLOT_DST]) {
        dnl_multiply_block(w, end - first);
        dnl_ferry_block(w, &r->scatter, first, end);
    }
}

static void dnl_walk_steps(dnl_rnn_walk *w)
{
    int64_t steps = w->job->steps, block = w->r->sheets.block;
    int64_t blocks = steps <= block ? 1 : dnl_div_up(steps, block);
    bool backward = w->r->layer.backward;
    for (int64_t i = 0; i < blocks; i++) {
        int64_t first = (backward ? blocks - 1 - i : i) * block;
        dnl_aim_sheets(w, first);
        if (i == 0)
            dnl_ready_actions(w);
        if (steps > 0 && backward)
            dnl_backward_block(w, first, dnl_min(first + block, steps));
        else if (steps > 0)
            dnl_forward_block(w, first, dnl_min(first + block, steps));
    }
    dnl_cross_boundary(w, backward ? 0 : steps, steps == 0);
}

static void dnl_rnn_task(void *context, int64_t task, int worker)
{
    const dnl_rnn_job *job = (const dnl_rnn_job *)context;
    const dnl_recurrence *r = job->r;
    int64_t groups = job->batch <= r->sheets.group ? 1 : dnl_div_up(job->batch, r->sheets.group);
    dnl_rnn_walk w;
    w.r = r;
    w.job = job;
    w.first = dnl_next_digit(&task, groups) * r->sheets.group;
    w.scratch = job->frame->scratch + r->packed_bytes + worker * r->worker_bytes;
    w.call.rows = dnl_min(r->sheets.group, job->batch - w.first);
    int64_t end = r->directions_apart ? task + 1 : r->layer.directions;
    for (w.direction = task; w.direction < end; w.direction++)
        dnl_walk_steps(&w);
}

#endif
