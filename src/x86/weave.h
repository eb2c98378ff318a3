/* Transposes a few rows that lie woven together, as the channels of pixels do, without leaving the
 * registers of AVX-512.
 *
 *     woven    a0 b0 c0 a1 b1 c1 a2 b2 | c2 a3 b3 c3 a4 b4 c4 a5 | b5 c5 a6 b6 c6 a7 b7 c7
 *     apart    a0 a1 a2 a3 a4 a5 a6 a7 | b0 b1 b2 b3 b4 b5 b6 b7 | c0 c1 c2 c3 c4 c5 c6 c7
 *
 * An even number of rows is halved, by parting the even lanes from the odd. With an odd number, no
 * two of a row's elements are in the same lane, so blends collect it and a permutation sorts it.
 * Weaving takes the same steps backward. */
#ifndef DNL_X86_WEAVE_H
#define DNL_X86_WEAVE_H

#include "access.h"

enum { DNL_MOST_WOVEN_ROWS = 8 };

/* Returns a new register, whose lanes are those that `order` picks from the 32 of two others. */
DNL_COLD static int dnl_emit_pick(dnl_generator *g, dnl_rm order, int low, int high)
{
    int to = dnl_take(g);
    dnl_x86_vm(g->x, DNL_VMOVUPS, to, order);
    dnl_x86_vvv(g->x, DNL_VPERMI2PS, to, low, high);
    return to;
}

/* Parts the even lanes from the odd, or weaves them, in pairs of registers `step` apart. */
DNL_COLD static void dnl_emit_halving(dnl_generator *g, dnl_registers *tile, int step, bool weaves)
{
    uint32_t order[2][16];
    for (int i = 0; i < 32; i++)
        order[i / 16][i % 16] = (uint32_t)(weaves ? i / 2 + i % 2 * 16 : i % 16 * 2 + i / 16);
    int orders[2];
    for (int i = 0; i < 2; i++) {
        orders[i] = dnl_take(g);
        dnl_x86_vm(g->x, DNL_VMOVUPS, orders[i], dnl_x86_constant(g->x, order[i], 64));
    }
    for (int i = 0; i < tile->rows; i++) {
        if (i & step)
            continue;
        int low = tile->reg[i], high = tile->reg[i + step];
        tile->reg[i] = (uint8_t)dnl_emit_pick(g, dnl_reg(orders[0]), low, high);
        tile->reg[i + step] = (uint8_t)dnl_emit_pick(g, dnl_reg(orders[1]), low, high);
        dnl_give(g, low);
        dnl_give(g, high);
    }
    dnl_give(g, orders[0]);
    dnl_give(g, orders[1]);
}

/* The two steps for `step` sets, each of an odd number of registers that are `step` apart. */
DNL_COLD static void dnl_emit_sorting(dnl_generator *g, dnl_registers *tile, int step, bool weaves)
{
    for (int i = 0; i < tile->rows; i++) {
        uint32_t order[16];
        for (int col = 0; col < 16; col++) {
            int lane = (col * (tile->rows / step) + i / step) % 16;
            order[weaves ? lane : col] = (uint32_t)(weaves ? col : lane);
        }
        int from = tile->reg[i];
        tile->reg[i] = (uint8_t)dnl_emit_pick(g, dnl_x86_constant(g->x, order, 64), from, from);
        dnl_give(g, from);
    }
}

DNL_COLD static void dnl_emit_blending(dnl_generator *g, dnl_registers *tile, int step, bool weaves)
{
    dnl_registers from = *tile;
    int rows = tile->rows / step;
    for (int tooth = 0; tooth < rows; tooth++) {
        uint64_t lanes = 0;
        for (int lane = tooth; lane < 16; lane += rows)
            lanes |= 1U << lane;
        dnl_emit_mask(g, DNL_MASK_COMB, tooth ? lanes : 0);
        for (int woven = 0; woven < tile->rows; woven++) {
            int apart = (woven / step * 16 + tooth) % rows * step + woven % step;
            uint8_t *to = &tile->reg[weaves ? woven : apart];
            int source = from.reg[weaves ? apart : woven], before = *to;
            *to = (uint8_t)(tooth == 0 ? source : tooth == 1 ? dnl_take(g) : before);
            if (tooth)
                dnl_x86_vvm(g->x, DNL_VBLENDMPS, *to, before,
                            dnl_masked(dnl_reg(source), DNL_MASK_COMB, false));
        }
    }
    for (int i = 0; i < tile->rows; i++)
        dnl_give(g, from.reg[i]);
}

/* The tile has one register for each row. */
DNL_COLD static void dnl_emit_weave(dnl_generator *g, dnl_registers *tile, bool weaves)
{
    int sets = tile->rows & -tile->rows;
    for (int step = 1; !weaves && step < sets; step *= 2)
        dnl_emit_halving(g, tile, step, false);
    if (sets < tile->rows) {
        (weaves ? dnl_emit_sorting : dnl_emit_blending)(g, tile, sets, weaves);
        (weaves ? dnl_emit_blending : dnl_emit_sorting)(g, tile, sets, weaves);
    }
    for (int step = sets / 2; weaves && step; step /= 2)
        dnl_emit_halving(g, tile, step, true);
}

/* Whether an operand's rows are woven: adjacent, and with no gap between columns. */
static inline bool dnl_is_woven(const dnl_generator *g, const dnl_layout *layout)
{
    int64_t rows = g->desc->rows;
    return dnl_is_avx512(g) && g->desc->row_counts == DNL_ROWS_EXACT && rows > 1 &&
           rows <= DNL_MOST_WOVEN_ROWS && layout->col == rows * layout->row;
}

#endif
