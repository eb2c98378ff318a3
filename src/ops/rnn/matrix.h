/* The product of a sheet and a matrix of weights, which is packed once and then used at every step.
 * A short run reads live weights where they lie.
 *
 * The columns go in strips, a kernel call each. Every other step takes them in the opposite order,
 * so that it starts with those that the step before left in the cache. Threads that share a step
 * always take the same strips, and so each keeps its part in its own L2. */
#ifndef DNL_OPS_RNN_MATRIX_H
#define DNL_OPS_RNN_MATRIX_H

#include "sheets.h"

/* Forward: to = from * weights^T * scale + addend. Backward: to = from * weights + addend. */
typedef struct dnl_matrix_use {
    int from, to, addend; /* sheets */
    int weights;          /* a dnl_rnn_parameter */
    int64_t first, count; /* its rows */
} dnl_matrix_use;

/* Where a kernel's operand is, relative to the current row of a sheet. */
typedef struct dnl_matrix_term {
    int sheet;
    int64_t offset, col;
} dnl_matrix_term;

enum { DNL_SLOT_ADDEND = DNL_SLOT_FREE, DNL_SLOT_SCALE, DNL_MATRIX_SLOTS };

typedef struct dnl_rnn_matrix {
    dnl_kernel kernels[2]; /* for a whole strip, and for the last */
    dnl_matrix_term term[DNL_MATRIX_SLOTS];
    int64_t strips, strip_cols, strip_bytes;
    int64_t packed_bytes; /* for one direction, or 0 if the weights are read where they lie */
    char *packed;         /* null if they are live, and so packed at `packed_offset` */
    int64_t packed_offset;
    bool stages;     /* the sheet is converted or padded before the kernels read it */
    bool prefetches; /* each strip asks for the next */
    bool warms;      /* and for its part of the cold sheets */
    double cycles_a_row;

    int slot, directions;
    int64_t source_offset, source_direction;
    dnl_plan plan;
    dnl_packer rows, weights;
} dnl_rnn_matrix;

/* ---- Running --------------------------------------------------------------------------------- */

typedef struct dnl_matrix_job {
    const dnl_rnn_matrix *matrix;
    const dnl_call *call; /* for the first strip */
    int shares;
    bool descending;
    const dnl_region *cold; /* to prefetch, in single rows: the first strip's part of each */
    int cold_count;
} dnl_matrix_job;

static inline void dnl_list_after_strip(const dnl_matrix_job *job, int64_t strip, int64_t next,
                                        dnl_region *ahead)
{
    const dnl_rnn_matrix *m = job->matrix;
    const char *first = job->call->slot[DNL_SLOT_B];
    int64_t start = next * m->strip_bytes;
    DNL_ROLLED
    for (int i = 0; i < job->cold_count; i++) {
        ahead[i] = job->cold[i];
        ahead[i].start += strip * ahead[i].row_bytes;
    }
    dnl_region weights = {first + start, dnl_min(m->strip_bytes, m->packed_bytes - start), 0,
                          m->prefetches && next != strip};
    ahead[job->cold_count] = weights;
    ahead[job->cold_count + 1].rows = 0;
}

static inline void dnl_multiply_strip(const dnl_matrix_job *job, int64_t strip, int64_t next)
{
    const dnl_rnn_matrix *m = job->matrix;
    char *const *first = job->call->slot;
    dnl_region ahead[DNL_SHEETS + 2];
    dnl_list_after_strip(job, strip, next, ahead);
    dnl_call call;
    call.rows = job->call->rows;
    call.ahead = ahead;
    call.slot[DNL_SLOT_A] = first[DNL_SLOT_A];
    call.slot[DNL_SLOT_B] = first[DNL_SLOT_B] + strip * m->strip_bytes;
    for (int slot = DNL_SLOT_DST; slot < DNL_MATRIX_SLOTS; slot++)
        call.slot[slot] =
            m->term[slot].sheet ? first[slot] + strip * m->strip_cols * m->term[slot].col : NULL;
    dnl_call_kernel(&m->kernels[strip + 1 == m->strips], &call);
}

static void dnl_multiply_share(void *context, int64_t share, int worker)
{
    const dnl_matrix_job *job = (const dnl_matrix_job *)context;
    int64_t first = 0, last = job->matrix->strips - 1;
    (void)worker;
    if (job->shares > 1) {
        first = job->matrix->strips * share / job->shares;
        last = job->matrix->strips * (share + 1) / job->shares - 1;
    }
    for (int64_t i = first; i <= last; i++) {
        int64_t next = dnl_min(i + 1, last);
        dnl_multiply_strip(job, job->descending ? first + last - i : i,
                           job->descending ? first + last - next : next);
    }
}

static inline int64_t dnl_source_offset(const dnl_rnn_matrix *m, int64_t direction)
{
    return m->source_offset + direction * m->source_direction;
}

static inline char *dnl_find_matrix(const dnl_rnn_matrix *m, const dnl_frame *frame,
                                    int64_t direction)
{
    if (!m->packed_bytes)
        return frame->call.slot[m->slot] + dnl_source_offset(m, direction);
    return (m->packed ? m->packed : frame->scratch + m->packed_offset) +
           direction * m->packed_bytes;
}

static void dnl_pack_matrix(const dnl_rnn_matrix *m, const char *weights, char *packed,
                            int64_t direction)
{
    dnl_pack(&m->weights, weights + dnl_source_offset(m, direction),
             packed + direction * m->packed_bytes, m->weights.lines, m->weights.k);
}

static void dnl_pack_constant_matrix(const void *plan, const dnl_frame *frame)
{
    const dnl_rnn_matrix *m = (const dnl_rnn_matrix *)plan;
    for (int direction = 0; direction < m->directions; direction++)
        dnl_pack_matrix(m, frame->call.slot[DNL_SLOT_NEW], m->packed, direction);
}

/* ---- Building -------------------------------------------------------------------------------- */

/* Sheets are f32, but may be multiplied as bf16 where that is all that src and the weights hold. */
static bool dnl_may_narrow(const dnl_setup *s, const dnl_rnn_layer *l, dnl_type weights)
{
    return s->options->math == DNL_MATH_BF16 ||
           (l->type == DNL_BF16 && weights != DNL_F32 && weights != DNL_F16);
}

DNL_COLD static dnl_problem dnl_pose_matrix(const dnl_setup *s, const dnl_rnn_layer *l,
                                            const dnl_sheets *sheets, const dnl_matrix_use *use)
{
    const dnl_tensor *weights = &s->operands[l->parameter[use->weights]].tensor;
    int64_t size = dnl_type_size(weights->type), cols = weights->shape[weights->rank - 1];
    int64_t row = use->count > 1 ? dnl_byte_stride(weights, weights->rank - 2) : size;
    int64_t col = cols > 1 ? dnl_byte_stride(weights, weights->rank - 1) : size;
    int64_t steps = use->weights == DNL_RNN_WEIGHTS ? sheets->block : 1;
    dnl_problem p;
    DNL_CLEAR(p);
    p.m = steps * sheets->group;
    p.n = l->backward ? cols : use->count;
    p.k = l->backward ? use->count : cols;
    p.batch = p.k_batch = 1;
    p.a.view = dnl_view_of(DNL_F32, sheets->sheet[use->from].row, 4);
    p.b.view = dnl_view_of(weights->type, l->backward ? col : row, l->backward ? row : col);
    p.b.constant = true;
    p.dst_size = 4;
    p.any_m = !sheets->equal_groups || (steps > 1 && (l->dynamic || l->steps % steps != 0));
    p.may_narrow = dnl_may_narrow(s, l, weights->type);
    return p;
}

/* Live weights are packed at every run, unless it multiplies too few rows by them to repay that. */
static dnl_plan dnl_plan_matrix(const dnl_backend *backend, const dnl_problem *p, bool live,
                                int64_t rows)
{
    const double scattered = 1.2; /* how much slower they are to read where they lie */
    const double whole = 2.5;     /* and to pack than a block that stays in L1 */
    dnl_plan packed = dnl_choose_method(backend, p);
    if (!live)
        return packed;
    dnl_problem as_given = *p;
    as_given.b.constant = false;
    dnl_plan plan = dnl_choose_method(backend, &as_given);
    double loss = (scattered * plan.cycles - packed.cycles) * (double)rows / (double)p->m;
    const dnl_view *b = &p->b.view;
    double packing =
        whole * dnl_pack_cycles(backend, b, b->line, b->k, (double)p->n * (double)p->k);
    return plan.b == DNL_READ_IN_PLACE && loss < packing ? plan : packed;
}

static void dnl_build_whole_packer(dnl_setup *s, dnl_packer *packer, const dnl_problem *p,
                                   const dnl_plan *plan, int side)
{
    bool is_a = side == DNL_SLOT_A;
    dnl_format format = plan->tile.format;
    packer->from = is_a ? p->a.view : p->b.view;
    packer->lines = is_a ? p->m : p->n;
    packer->k = packer->block_k = p->k;
    packer->granule = dnl_granule(&plan->tile);
    packer->width = is_a || plan->method == DNL_METHOD_DOT ? 0 : plan->tile.nr;
    dnl_lay_out_pack(packer, is_a ? format.a : format.b, format.group, s->backend->lanes);
    dnl_build_packer(s->backend, packer);
}

/* The weights as the kernels read them. */
static dnl_view dnl_weights_view(const dnl_rnn_matrix *m, const dnl_problem *p)
{
    return m->packed_bytes ? m->weights.to
                           : dnl_view_in_groups(p->b.view, m->plan.tile.format.group);
}

/* Short strips lose less of what the cache holds at each turn, but each costs a call. */
DNL_COLD static void dnl_choose_strips(const dnl_cpu *cpu, const dnl_problem *p, dnl_rnn_matrix *m)
{
    enum { FEWEST_ROWS_TO_PREFETCH = 8 }; /* with fewer, memory is the limit anyway */
    int64_t nr = m->plan.tile.nr, line = p->k * dnl_type_size(m->plan.tile.format.b);
    int64_t room = cpu->l1_bytes * 3 / 4; /* the rest is for the sheets */
    m->strip_cols = dnl_even_block(p->n, room / line, nr);
    m->strips = dnl_div_up(p->n, m->strip_cols);
    m->strip_bytes = m->strip_cols * dnl_weights_view(m, p).leap;
    m->prefetches =
        m->strips > 1 && m->packed_bytes > cpu->l2_bytes / 2 && p->m >= FEWEST_ROWS_TO_PREFETCH;
    m->cycles_a_row = m->plan.cycles / (double)p->m;
}

/* Writes the epilogue, and returns the slot that the sums start from, or 0. */
static int dnl_write_matrix_epilogue(dnl_program *p, const dnl_rnn_matrix *m, dnl_type addend)
{
    bool scales = m->term[DNL_SLOT_SCALE].sheet, adds = m->term[DNL_SLOT_ADDEND].sheet;
    bool seeds = adds && addend == DNL_F32 && !scales && m->plan.tile.seeds;
    dnl_value x = dnl_lane_input(p);
    if (scales)
        x = dnl_lane_mul(p, x, dnl_lane_load(p, dnl_place_of(DNL_SLOT_SCALE, DNL_F32)));
    if (adds && !seeds) {
        dnl_value bits = dnl_lane_load(p, dnl_place_of(DNL_SLOT_ADDEND, addend));
        x = dnl_lane_add(p, x, dnl_lane_widen(p, addend, bits));
    }
    dnl_lane_store(p, dnl_place_of(DNL_SLOT_DST, DNL_F32), x);
    return seeds ? DNL_SLOT_ADDEND : 0;
}

DNL_COLD static void dnl_build_matrix_kernels(dnl_setup *s, const dnl_sheets *sheets,
                                              const dnl_problem *p, dnl_rnn_matrix *m)
{
    const dnl_tile *tile = &m->plan.tile;
    dnl_view a = m->stages ? m->rows.to : p->a.view, b = dnl_weights_view(m, p);
    dnl_layout a_layout = {a.line, a.k, false}, b_layout = {b.k, b.line, m->weights.width > 0};
    dnl_program program = dnl_new_program(s);
    dnl_kernel_desc desc;
    DNL_CLEAR(desc);
    desc.method = m->plan.method;
    desc.rows = p->m;
    desc.row_counts = p->any_m ? DNL_ROWS_ANY : DNL_ROWS_EXACT;
    desc.program = &program;
    desc.seed =
        dnl_write_matrix_epilogue(&program, m, sheets->sheet[m->term[DNL_SLOT_ADDEND].sheet].type);
    desc.layout[DNL_SLOT_A] = a_layout;
    desc.layout[DNL_SLOT_B] = b_layout;
    for (int slot = DNL_SLOT_DST; slot < DNL_MATRIX_SLOTS; slot++) {
        const dnl_sheet *sheet = &sheets->sheet[m->term[slot].sheet];
        dnl_layout layout = {sheet->row, sheet->col, slot == DNL_SLOT_DST};
        desc.layout[slot] = layout;
    }
    dnl_use_tile(&desc, tile);
    desc.k = dnl_round_up(p->k, desc.granule);
    desc.b_panel = b.leap * tile->nr;
    desc.prefetch_rate = m->prefetches ? dnl_type_size(b.type) / (double)p->m : 0;
    if (m->warms)
        desc.prefetch_rate += (double)sheets->cold_bytes / (double)(p->n * p->k);
    desc.output_is_near = sheets->sheet[m->term[DNL_SLOT_DST].sheet].span == DNL_ONE_STEP;
    for (int last = m->strips == 1; last < 2; last++) {
        desc.cols = last ? p->n - (m->strips - 1) * m->strip_cols : m->strip_cols;
        s->backend->build(s->backend, &desc, &m->kernels[last]);
    }
}

/* The weights' first row is also the first column of whatever runs along their rows. */
DNL_COLD static void dnl_aim_matrix(const dnl_rnn_layer *l, const dnl_sheets *sheets,
                                    const dnl_matrix_use *use, dnl_rnn_matrix *m)
{
    int names[DNL_MATRIX_SLOTS] = {
        use->from, 0, 0, use->to, use->addend, dnl_parameter_sheet(DNL_RNN_SCALES + use->weights)};
    for (int slot = 0; slot < DNL_MATRIX_SLOTS; slot++) {
        const dnl_sheet *sheet = &sheets->sheet[names[slot]];
        bool along_rows = l->backward ? slot == DNL_SLOT_A : slot >= DNL_SLOT_FREE;
        dnl_matrix_term term = {sheet->span != DNL_UNUSED ? names[slot] : 0,
                                along_rows ? use->first * sheet->col : 0, sheet->col};
        m->term[slot] = term;
    }
}

DNL_COLD static void dnl_build_matrix(dnl_setup *s, const dnl_rnn_layer *l,
                                      const dnl_sheets *sheets, const dnl_matrix_use *use,
                                      dnl_rnn_matrix *m)
{
    dnl_problem p = dnl_pose_matrix(s, l, sheets, use);
    m->slot = l->parameter[use->weights];
    m->plan = dnl_plan_matrix(s->backend, &p, !dnl_is_constant(s, m->slot), l->steps * l->batch);
    m->stages = m->plan.a != DNL_READ_IN_PLACE;
    if (m->stages)
        dnl_build_whole_packer(s, &m->rows, &p, &m->plan, DNL_SLOT_A);
    if (m->plan.b != DNL_READ_IN_PLACE) {
        dnl_build_whole_packer(s, &m->weights, &p, &m->plan, DNL_SLOT_B);
        m->packed_bytes = dnl_packed_bytes(&m->weights, p.n);
    }
    dnl_choose_strips(s->backend->cpu, &p, m);
    m->warms = use->to == DNL_SHEET_HIDDEN && sheets->cold_count > 0;
    dnl_aim_matrix(l, sheets, use, m);
    dnl_build_matrix_kernels(s, sheets, &p, m);

    m->directions = l->directions;
    const dnl_tensor *weights = &s->operands[m->slot].tensor;
    m->source_offset = use->first * dnl_byte_stride(weights, weights->rank - 2);
    m->source_direction = dnl_byte_stride(weights, weights->rank - 3);
    if (dnl_is_constant(s, m->slot)) {
        m->packed = dnl_keep_buffer(s, l->directions * m->packed_bytes);
        dnl_add_stage(s, dnl_pack_constant_matrix, m, m->slot, 0);
    }
}

#endif
