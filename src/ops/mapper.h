/* The stage that runs a lane program on every element: dst = program(A).
 *
 * The dimension along which dst is densest goes in the lanes, a second one makes the kernel's rows,
 * and tasks count through the rest. If A is dense along the rows instead, the kernel transposes. */
#ifndef DNL_OPS_MAPPER_H
#define DNL_OPS_MAPPER_H

#include "setup.h"

enum { DNL_MAP_TASK_ELEMENTS = 16384 }; /* a few microseconds, and within L2 */

typedef struct dnl_mapper {
    dnl_route route;
    dnl_method method;
    dnl_dim rows, cols;
    dnl_space outer;
    int64_t block_rows, block_cols;
    int lanes, workers;
    double cycles_an_element;
    /* For a whole block of columns, and for the last. If the columns are dynamic, these two take
     * vectors and single elements as their rows. */
    dnl_kernel kernels[2];
} dnl_mapper;

typedef struct dnl_map_job {
    const dnl_mapper *mapper;
    const dnl_frame *frame;
    int64_t rows, cols, row_blocks, col_blocks;
} dnl_map_job;

static void dnl_map_task(void *context, int64_t task, int worker)
{
    const dnl_map_job *job = (const dnl_map_job *)context;
    const dnl_mapper *m = job->mapper;
    int64_t col = dnl_next_digit(&task, job->col_blocks) * m->block_cols;
    int64_t row = dnl_next_digit(&task, job->row_blocks) * m->block_rows;
    int64_t cols = dnl_min(m->block_cols, job->cols - col);
    dnl_call call;
    (void)worker;
    dnl_route_slots(call.slot, &m->route, job->frame);
    dnl_move_to_point(call.slot, m->route.slots, &m->outer, task, job->frame);
    dnl_move_along(call.slot, m->route.slots, &m->rows, row);
    dnl_move_along(call.slot, m->route.slots, &m->cols, col);

    if (!m->cols.dynamic) {
        call.rows = dnl_min(m->block_rows, job->rows - row);
        dnl_call_kernel(&m->kernels[cols < m->block_cols], &call);
        return;
    }
    call.rows = cols / m->lanes;
    if (call.rows)
        dnl_call_kernel(&m->kernels[0], &call);
    dnl_move_along(call.slot, m->route.slots, &m->cols, call.rows * m->lanes);
    call.rows = cols % m->lanes;
    if (call.rows)
        dnl_call_kernel(&m->kernels[1], &call);
}

static void dnl_run_mapper(const void *plan, const dnl_frame *frame)
{
    const dnl_mapper *m = (const dnl_mapper *)plan;
    dnl_map_job job = {m, frame, dnl_size_in_run(&m->rows, frame), dnl_size_in_run(&m->cols, frame),
                       0, 0};
    job.row_blocks = dnl_div_up(job.rows, m->block_rows);
    job.col_blocks = dnl_div_up(job.cols, m->block_cols);
    int64_t points = dnl_points(&m->outer, frame);
    int workers =
        dnl_workers_for((double)(points * job.rows * job.cols) * m->cycles_an_element, m->workers);
    dnl_spread(frame, workers, points * job.row_blocks * job.col_blocks, dnl_map_task, &job);
}

/* The dimension with the smallest stride in a slot, other than 0, or -1. */
static int dnl_densest_dim(const dnl_space *space, int slot)
{
    int best = -1;
    for (int i = 0; i < space->rank; i++) {
        int64_t stride = dnl_abs(space->dim[i].stride[slot]);
        if (stride && (best < 0 || stride < dnl_abs(space->dim[best].stride[slot])))
            best = i;
    }
    return best;
}

/* A transposition writes down a block's rows. A square block uses whole cache lines and few pages
 * on both sides. But rows that are a large power of two apart share a few of L1's sets, and the
 * stores stall unless those can hold them all. */
DNL_COLD static int64_t dnl_transposed_rows(int64_t row_stride)
{
    enum { SQUARE = 128, ONE_TILE = 16 };
    return dnl_min(dnl_max(dnl_rows_in_l1(row_stride), ONE_TILE), SQUARE);
}

/* Chooses the dimensions and blocks, and returns the method. */
DNL_COLD static dnl_method dnl_plan_mapper(dnl_mapper *m, dnl_type type)
{
    dnl_space *space = &m->outer;
    m->cols = dnl_remove_dim(space, dnl_densest_dim(space, DNL_SLOT_DST));
    int source = dnl_densest_dim(space, DNL_SLOT_A), size = dnl_type_size(type);
    bool transposes = !m->cols.dynamic && dnl_abs(m->cols.stride[DNL_SLOT_A]) > size &&
                      source >= 0 && space->dim[source].stride[DNL_SLOT_A] == size;
    int rows = transposes ? source : dnl_densest_dim(space, DNL_SLOT_DST);
    m->rows = dnl_remove_dim(space, m->cols.dynamic ? -1 : rows);

    int64_t height = transposes ? dnl_transposed_rows(m->rows.stride[DNL_SLOT_DST]) : 1;
    int64_t width = dnl_round_up(DNL_MAP_TASK_ELEMENTS / dnl_min(m->rows.size, height), 16);
    m->block_cols = dnl_min(m->cols.size, width);
    m->block_rows = dnl_div_up(DNL_MAP_TASK_ELEMENTS, m->block_cols);
    m->block_rows =
        dnl_min(m->rows.size, transposes ? dnl_round_up(m->block_rows, 16) : m->block_rows);
    return transposes ? DNL_METHOD_TRANSPOSE : DNL_METHOD_MAP;
}

DNL_COLD static void dnl_build_map_kernels(dnl_setup *s, dnl_mapper *m, dnl_kernel_desc *desc)
{
    for (int last = 0; last < 2; last++) {
        desc->rows = m->block_rows;
        desc->cols = last ? m->cols.size % m->block_cols : m->block_cols;
        if (m->cols.dynamic) {
            desc->rows = m->block_cols;
            desc->cols = last ? 1 : m->lanes;
            for (int slot = 0; slot < DNL_MAX_SLOTS; slot++)
                desc->layout[slot].row = desc->layout[slot].col * desc->cols;
        } else if (!m->rows.dynamic && m->rows.size % m->block_rows == 0) {
            desc->row_counts = DNL_ROWS_EXACT;
        }
        if (desc->cols > 0)
            s->backend->build(s->backend, desc, &m->kernels[last]);
    }
}

/* Appends to a program whatever turns an element of A, as it was loaded, into a stored result. */
typedef void dnl_map_body(dnl_program *p, dnl_value element, const void *context);

typedef struct dnl_map_program {
    dnl_type type; /* of A */
    dnl_map_body *body;
    const void *context;
} dnl_map_program;

static dnl_program dnl_write_map_program(dnl_setup *s, dnl_map_program map, bool transposes)
{
    dnl_program program = dnl_new_program(s);
    dnl_value element = transposes ? dnl_lane_input(&program)
                                   : dnl_lane_load(&program, dnl_place_of(DNL_SLOT_A, map.type));
    map.body(&program, element, map.context);
    return program;
}

/* Returns null if there is nothing to do. */
DNL_COLD static const dnl_mapper *dnl_build_mapper(dnl_setup *s, dnl_space *space, dnl_route route,
                                                   dnl_map_program map)
{
    dnl_mapper *m = dnl_simplify(space) ? (dnl_mapper *)dnl_keep(s, sizeof *m) : NULL;
    if (!m)
        return NULL;
    m->route = route;
    m->outer = *space;
    m->lanes = s->backend->lanes;
    m->workers = route.constant == DNL_NO_SLOT ? s->workers : 1;
    m->method = dnl_plan_mapper(m, map.type);

    dnl_program program = dnl_write_map_program(s, map, m->method == DNL_METHOD_TRANSPOSE);
    m->cycles_an_element = (2 + dnl_cycles_a_lane_step * program.count) / m->lanes;
    dnl_kernel_desc desc;
    dnl_describe_kernel(&desc, m->method, &m->rows, &m->cols, &program);
    desc.format.a = map.type;
    dnl_build_map_kernels(s, m, &desc);
    return m;
}

DNL_COLD static void dnl_add_mapper(dnl_setup *s, dnl_space *space, dnl_route route,
                                    dnl_map_program map)
{
    const dnl_mapper *m = dnl_build_mapper(s, space, route, map);
    if (!m)
        return;
    bool transposes = m->method == DNL_METHOD_TRANSPOSE;
    int64_t tasks = dnl_points(&m->outer, NULL) * dnl_div_up(m->rows.size, m->block_rows) *
                    dnl_div_up(m->cols.size, m->block_cols);
    if (tasks == 1 && !m->cols.dynamic)
        dnl_add_single_call(s, m->kernels, route, &m->rows);
    else
        dnl_add_stage(s, dnl_run_mapper, m, route.constant, 0);
    if (route.dst != DNL_SLOT_DST)
        return;

    dnl_info *info = &s->op->info;
    info->algorithm = transposes ? "transpose" : "map";
    info->mr = transposes ? m->lanes : 1;
    info->nr = m->lanes;
    info->mc = m->block_rows;
    info->nc = m->block_cols;
    info->splits = 1;
    info->tasks = tasks;
}

#endif
