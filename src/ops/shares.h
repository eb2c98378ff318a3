/* Cuts a product's blocks further, so that its workers finish together.
 *
 * Smaller tasks even out the workers' loads, but then more of them fetch or pack the same part of a
 * factor. So each way of cutting is played through, as dnl_parallel_for would hand it out. That
 * changes no result. */
#ifndef DNL_OPS_SHARES_H
#define DNL_OPS_SHARES_H

#include "../platform/parallel.h"
#include "plan.h"

static inline bool dnl_keeps_partials(const dnl_problem *p, const dnl_plan *plan)
{
    return plan->kc < p->k || p->k_batch > 1;
}

/* The cycles for a worker to get hold of one line of a factor. Some of a fetch is hidden. */
static double dnl_line_cycles(const dnl_cpu *cpu, const dnl_problem *p, const dnl_factor *factor,
                              int64_t lines, bool packs)
{
    double bytes = (double)(p->k_batch * dnl_factor_bytes(factor, 1, p->k));
    double share_of_l2 = bytes * (double)lines / (double)cpu->l2_bytes;
    const double unhidden = 0.5 * dnl_smaller(share_of_l2, 1), packing_a_byte = 0.05;
    return bytes * (unhidden / cpu->speeds.one_stream + (packs ? packing_a_byte : 0));
}

typedef struct dnl_played_worker {
    double time;
    int64_t next, end; /* what is left of its own range */
    int64_t held;      /* the run of tasks whose kept factor it has */
} dnl_played_worker;

/* When the last worker would finish, with blocks of mc x nc. */
DNL_COLD static double dnl_finish_time(const dnl_cpu *cpu, const dnl_problem *p,
                                       const dnl_plan *plan, int64_t mc, int64_t nc)
{
    const double slow_core = 0.03; /* the share of a task to allow for one */
    /* A cut between columns interrupts each row of dst, and of a B that is read in place. */
    const double seam = nc < p->n ? 10 : 0;
    const double handing_out = 600;
    const double start = handing_out + (plan->b == DNL_READ_IN_PLACE ? seam * (double)p->k : 0);
    double parts = plan->splits, element = plan->cycles / (double)(p->m * p->n) / parts;
    double row = dnl_line_cycles(cpu, p, &p->a, p->m, plan->a == DNL_STAGE_BLOCKS) / parts;
    double col =
        dnl_line_cycles(cpu, p, &p->b, p->n, plan->b == DNL_STAGE_BLOCKS && !plan->kernel_packs_b) /
        parts;
    int64_t row_blocks = dnl_div_up(p->m, mc), col_blocks = dnl_div_up(p->n, nc);
    int64_t blocks = row_blocks * col_blocks, inner = plan->keeps_a ? col_blocks : row_blocks;

    dnl_played_worker workers[DNL_MAX_WORKERS];
    int64_t tasks = blocks * p->batch * plan->splits;
    for (int i = 0; i < plan->workers; i++) {
        workers[i].time = 0;
        workers[i].next = dnl_div_up(tasks * i, plan->workers);
        workers[i].end = dnl_div_up(tasks * (i + 1), plan->workers);
        workers[i].held = -1;
    }
    double last = 0;
    for (int64_t left = tasks; left > 0; left--) {
        dnl_played_worker *worker = workers, *fullest = workers;
        for (dnl_played_worker *other = workers; other < workers + plan->workers; other++) {
            worker = other->time < worker->time ? other : worker;
            fullest = other->end - other->next > fullest->end - fullest->next ? other : fullest;
        }
        int64_t task = worker->next < worker->end ? worker->next++ : --fullest->end;
        int64_t fast = task % inner, slow = task % blocks / inner;
        double rows = (double)dnl_min(mc, p->m - mc * (plan->keeps_a ? slow : fast));
        double cols = (double)dnl_min(nc, p->n - nc * (plan->keeps_a ? fast : slow));
        bool has = worker->held == task / inner && !dnl_keeps_partials(p, plan);
        worker->held = task / inner;
        worker->time += start + rows * (cols * element + seam + (has && plan->keeps_a ? 0 : row)) +
                        (has && !plan->keeps_a ? 0 : cols * col);
        last = dnl_larger(last, worker->time);
    }
    return last + slow_core * (double)(mc * nc) * element;
}

DNL_COLD static void dnl_share_among_workers(const dnl_cpu *cpu, const dnl_problem *p,
                                             dnl_plan *plan)
{
    enum { PLENTY = 12 }; /* with so many tasks for each worker, the last one hardly matters */
    int64_t most = PLENTY * (int64_t)plan->workers / (p->batch * plan->splits);
    int64_t fewest_down = dnl_div_up(p->m, plan->mc), fewest_across = dnl_div_up(p->n, plan->nc);
    double least = 0;
    for (int64_t across = fewest_across, nc = 0;
         plan->workers > 1 && across * fewest_down <= most && nc != plan->tile.nr;
         across += 1 + across / 8) {
        int64_t wider = nc;
        nc = dnl_block_for_count(p->n, across, plan->tile.nr);
        for (int64_t down = fewest_down, mc = 0; nc != wider && down * across <= most;
             down += 1 + down / 3) {
            int64_t taller = mc;
            mc = dnl_block_for_count(p->m, down, plan->tile.mr);
            double time = mc == taller ? least : dnl_finish_time(cpu, p, plan, mc, nc);
            if (least == 0 || time < least) {
                least = time;
                plan->mc = mc;
                plan->nc = nc;
            }
        }
    }
}

#endif
