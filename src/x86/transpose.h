/* A register tile read from an operand whose elements are adjacent down each column.
 *
 * Loads and shuffles share the work. A run of a column's rows goes straight to the part of a
 * register where that column belongs, and a 4 x 4 transposition within every 16 bytes does the
 * rest. AVX-512 is short of loads, so where it can it takes runs of eight, at the price of one more
 * shuffle. */
#ifndef DNL_X86_TRANSPOSE_H
#define DNL_X86_TRANSPOSE_H

#include "weave.h"

/* Puts `run` adjacent elements into one part of `to`. Part 0 comes first, and clears the others. */
DNL_COLD static void dnl_emit_load_part(dnl_generator *g, int to, int part, int run, dnl_rm at)
{
    dnl_type type = g->desc->format.a;
    dnl_vector_op insert = run == 8 ? DNL_VINSERTF32X8 : DNL_VINSERTF128;
    if (part == 0) {
        dnl_x86_vm(g->x, dnl_extension(type), to, dnl_sized(at, 4 * run));
    } else if (dnl_type_size(type) == 4) {
        dnl_x86_vvmi(g->x, insert, to, to, at, part);
    } else {
        int wide = dnl_take(g);
        dnl_x86_vm(g->x, dnl_extension(type), wide, dnl_sized(at, 4 * run));
        dnl_x86_vvmi(g->x, insert, to, to, dnl_reg(wide), part);
        dnl_give(g, wide);
    }
}

DNL_COLD static void dnl_emit_transpose_4x4(dnl_generator *g, uint8_t reg[4])
{
    enum { LOW_PAIRS = 0x44, HIGH_PAIRS = 0xEE };
    dnl_x86 *x = g->x;
    int a = reg[0], b = reg[1], c = reg[2], d = reg[3], t = dnl_take(g);
    dnl_x86_vvv(x, DNL_VUNPCKLPS, t, a, b); /* t = a0 b0 a1 b1 */
    dnl_x86_vvv(x, DNL_VUNPCKHPS, b, a, b); /* b = a2 b2 a3 b3 */
    dnl_x86_vvv(x, DNL_VUNPCKLPS, a, c, d); /* a = c0 d0 c1 d1 */
    dnl_x86_vvv(x, DNL_VUNPCKHPS, d, c, d); /* d = c2 d2 c3 d3 */
    dnl_x86_vvmi(x, DNL_VSHUFPS, c, t, dnl_reg(a), LOW_PAIRS);
    dnl_x86_vvmi(x, DNL_VSHUFPS, a, t, dnl_reg(a), HIGH_PAIRS);
    dnl_x86_vvmi(x, DNL_VSHUFPS, t, b, dnl_reg(d), LOW_PAIRS);
    dnl_x86_vvmi(x, DNL_VSHUFPS, d, b, dnl_reg(d), HIGH_PAIRS);
    dnl_give(g, b);
    reg[0] = (uint8_t)c;
    reg[1] = (uint8_t)a;
    reg[2] = (uint8_t)t;
}

/* After runs of eight, each register holds half of two rows: these get their halves together. */
static void dnl_emit_exchange_halves(dnl_generator *g, uint8_t *upper, const uint8_t *lower)
{
    enum { EVEN_PARTS = 0x88, ODD_PARTS = 0xDD };
    int joined = dnl_take(g);
    dnl_x86_vvmi(g->x, DNL_VSHUFF32X4, joined, *upper, dnl_reg(*lower), EVEN_PARTS);
    dnl_x86_vvmi(g->x, DNL_VSHUFF32X4, *lower, *upper, dnl_reg(*lower), ODD_PARTS);
    dnl_give(g, *upper);
    *upper = (uint8_t)joined;
}

static inline bool dnl_reads_woven(const dnl_generator *g)
{
    return dnl_type_size(g->desc->format.a) == 4 && dnl_is_woven(g, &g->desc->layout[DNL_SLOT_A]);
}

DNL_COLD static void dnl_emit_unwoven_tile(dnl_generator *g, dnl_registers *tile, dnl_rm corner)
{
    for (int i = 0; i < tile->rows; i++) {
        int count = dnl_lanes_in(g, tile->rows * tile->cols, i);
        dnl_span span = {dnl_moved(corner, (int64_t)i * g->x->width), 4, count, 4};
        tile->reg[i] = (uint8_t)(count > 0 ? dnl_take(g) : dnl_take_zero(g));
        if (count > 0)
            dnl_emit_load(g, tile->reg[i], span, DNL_VMOVUPS);
    }
    dnl_emit_weave(g, tile, false);
}

/* The tile is one vector wide. Unless it is woven, it has one row or a multiple of four. */
DNL_COLD static void dnl_emit_transposed_tile(dnl_generator *g, dnl_registers *tile, dnl_rm corner)
{
    const dnl_layout *layout = &g->desc->layout[DNL_SLOT_A];
    DNL_MARK(g->x, "load and transpose");
    if (dnl_reads_woven(g)) {
        dnl_emit_unwoven_tile(g, tile, corner);
        return;
    }
    int run = dnl_is_avx512(g) && tile->rows % 8 == 0 && tile->cols > 8 ? 8 : 4;
    for (int row = 0; row < tile->rows; row++) {
        int first_col = row % run / 4 * 8 + row % 4;
        tile->reg[row] = (uint8_t)(first_col < tile->cols ? dnl_take(g) : dnl_take_zero(g));
    }
    if (tile->rows == 1) {
        dnl_type type = g->desc->format.a;
        dnl_span span = {corner, dnl_type_size(type), tile->cols, layout->col};
        dnl_emit_load(g, tile->reg[0], span, dnl_extension(type));
        return;
    }

    /* Column by column, so that each cache line is visited once even if they all share a set. */
    int parts = g->lanes / run;
    for (int col = 0; col < tile->cols; col++)
        for (int row = 0; row < tile->rows; row += run)
            dnl_emit_load_part(g, tile->reg[row + col / 4 / parts * 4 + col % 4], col / 4 % parts,
                               run, dnl_moved(corner, row * layout->row + col * layout->col));
    for (int row = 0; row < tile->rows; row += 4)
        dnl_emit_transpose_4x4(g, &tile->reg[row]);
    for (int row = 0; run == 8 && row < tile->rows; row++)
        if (row % 8 < 4)
            dnl_emit_exchange_halves(g, &tile->reg[row], &tile->reg[row + 4]);
}

#endif
