/* Chooses a product's format and steps on AMX, and estimates its cycles there. */
#ifndef DNL_X86_AMX_TILING_H
#define DNL_X86_AMX_TILING_H

#include "amx.h"
#include "tiling.h"

/* Cycles on Sapphire Rapids. These are estimates, and have not been measured with this library. */
enum {
    DNL_AMX_MULTIPLY = 16, /* from one to the next, and likewise for stores */
    DNL_AMX_STORE = 16,
    /* No step is shorter than a multiply's latency, since the next one reuses its registers. */
    DNL_AMX_LATENCY = 52,
    DNL_AMX_L2_ROW = 2, /* for each row of a tile that comes from L2 */
    /* What nothing overlaps: the configuration, and the last sums' trip through the stack. */
    DNL_AMX_CALL = 220 + 200
};

/* Returns false if the tiles cannot take these types. */
DNL_COLD static bool dnl_amx_format(const dnl_cpu *cpu, const dnl_product *p, dnl_format *format)
{
    dnl_format same = {p->a, p->b, 4 / dnl_type_size(p->a)}, bf16 = {DNL_BF16, DNL_BF16, 2};
    *format = same;
    if (dnl_sums_integers(p))
        return true;
    if (p->a == DNL_F16 && p->b == DNL_F16)
        return (cpu->features & DNL_CPU_AMX_FP16) != 0;
    /* With few rows the time goes into reading B, which widening would double. */
    bool compressed = p->m <= DNL_MAX_ROWS_FOR_NARROW_B && dnl_type_size(p->b) == 1;
    *format = bf16;
    return dnl_suits_bf16(p) && !compressed;
}

/* The groups in a step: the fewest steps that cover k, with the least padding. A k of 48 in bf16 is
 * two steps of 24, and so A can be read in place. */
static int64_t dnl_amx_step_groups(int64_t groups)
{
    return dnl_div_up(groups, dnl_div_up(groups, DNL_AMX_ROWS));
}

DNL_COLD static double dnl_amx_cycles(const dnl_cpu *cpu, const dnl_product *p,
                                      const dnl_tile *tile)
{
    int64_t steps = dnl_div_up(p->k, tile->granule), groups = tile->granule / tile->format.group;
    int64_t row_tiles = dnl_div_up(p->m, DNL_AMX_ROWS), col_tiles = dnl_div_up(p->n, DNL_AMX_COLS);
    double b_bytes = (double)(steps * groups) * (double)(col_tiles * DNL_AMX_ROW_BYTES);
    bool b_in_l1 = dnl_stays_in_l1(cpu, b_bytes);

    double cycles = DNL_AMX_CALL;
    for (int64_t down = 1; down <= 2; down++) {
        for (int64_t across = 1; across <= 2; across++) {
            double blocks = (double)(down == 2 ? row_tiles / 2 : row_tiles % 2) *
                            (double)(across == 2 ? col_tiles / 2 : col_tiles % 2);
            int64_t step = dnl_max(down * across * DNL_AMX_MULTIPLY, DNL_AMX_LATENCY);
            if (!b_in_l1)
                step = dnl_max(step, across * groups * DNL_AMX_L2_ROW);
            cycles +=
                blocks * (double)(steps * step + DNL_AMX_LATENCY + down * across * DNL_AMX_STORE);
        }
    }
    return cycles;
}

static bool dnl_choose_amx_tile(const dnl_backend *backend, const dnl_product *p, dnl_tile *tile)
{
    if (p->k == 0 || !dnl_amx_format(backend->cpu, p, &tile->format))
        return false;
    int group = tile->format.group;
    tile->mr = (int)dnl_min(p->m, 2 * (int64_t)DNL_AMX_ROWS);
    tile->nr = p->n > DNL_AMX_COLS ? 2 * DNL_AMX_COLS : DNL_AMX_COLS;
    tile->granule = group * (int)dnl_amx_step_groups(dnl_div_up(p->k, group));
    tile->chains = 1;
    tile->cycles = dnl_amx_cycles(backend->cpu, p, tile);
    return true;
}

#endif
