/* Transposes a few rows that lie woven together, as the channels of pixels do, without leaving the
 * registers.
 *
 *     woven    a0 b0 c0 a1 b1 c1 a2 b2 | c2 a3 b3 c3 a4 b4 c4 a5 | b5 c5 a6 b6 c6 a7 b7 c7
 *     apart    a0 a1 a2 a3 a4 a5 a6 a7 | b0 b1 b2 b3 b4 b5 b6 b7 | c0 c1 c2 c3 c4 c5 c6 c7
 *
 * An even number of rows is halved, by parting the even lanes from the odd. With an odd number, no
 * two of a row's elements are in the same lane, so blends collect it and a permutation sorts it.
 * Only the last step crosses 16-byte parts, and it puts right the order that the others leave.
 * Weaving takes the same steps backward. */
#ifndef DNL_X86_WEAVE_H
#define DNL_X86_WEAVE_H

#include "access.h"

enum { DNL_MOST_WOVEN_ROWS = 8 };

/* Eight rows take a permutation of two registers, which AVX2 lacks. */
static inline int dnl_most_woven_rows(int lanes)
{
    return DNL_MOST_WOVEN_ROWS - (lanes < 16);
}

typedef struct dnl_loom {
    dnl_registers *tile; /* it has one register for each row */
    bool weaves;
    int sets;      /* that quick halvings make; a set's registers are this far apart */
    int place[16]; /* the lane where they leave each element of a register */
} dnl_loom;

/* Parts the even lanes from the odd within each 16 bytes, or weaves them again. */
DNL_COLD static void dnl_emit_quick_halving(dnl_generator *g, const dnl_loom *loom, int step)
{
    enum { EVEN = 0x88, ODD = 0xDD };
    uint8_t *reg = loom->tile->reg;
    for (int i = 0; i < loom->tile->rows; i++) {
        if (i & step)
            continue;
        int low = reg[i], high = reg[i + step];
        reg[i] = (uint8_t)dnl_take(g);
        dnl_x86_vvmi(g->x, loom->weaves ? DNL_VUNPCKLPS : DNL_VSHUFPS, reg[i], low, dnl_reg(high),
                     loom->weaves ? (int)DNL_NO_IMMEDIATE : (int)EVEN);
        dnl_x86_vvmi(g->x, loom->weaves ? DNL_VUNPCKHPS : DNL_VSHUFPS, high, low, dnl_reg(high),
                     loom->weaves ? (int)DNL_NO_IMMEDIATE : (int)ODD);
        dnl_give(g, low);
    }
}

/* Takes each row from the two registers of its set, or from the one that holds it all. */
DNL_COLD static void dnl_emit_sorting(dnl_generator *g, const dnl_loom *loom)
{
    dnl_registers from = *loom->tile;
    int sets = loom->sets, rows = from.rows / sets, lanes = g->lanes;
    uint32_t order[DNL_MOST_WOVEN_ROWS * 16];
    for (int i = 0; i < rows * lanes; i++) {
        int row = i % rows, apart = row * lanes + i / rows;
        int woven = (rows == 2 ? i / lanes : row) * lanes + loom->place[i % lanes];
        order[loom->weaves ? woven : apart] = (uint32_t)(loom->weaves ? apart : woven);
    }
    for (int i = 0; i < from.rows; i++) {
        int to = dnl_take(g);
        dnl_x86_vm(g->x, DNL_VMOVUPS, to,
                   dnl_x86_constant(g->x, &order[(size_t)(i / sets) * (size_t)lanes], g->x->width));
        if (rows == 2)
            dnl_x86_vvv(g->x, DNL_VPERMI2PS, to, from.reg[i % sets], from.reg[i % sets + sets]);
        else
            dnl_x86_vvv(g->x, DNL_VPERMPS, to, to, from.reg[i]);
        loom->tile->reg[i] = (uint8_t)to;
    }
    dnl_give_tile(g, &from);
}

DNL_COLD static void dnl_emit_blending(dnl_generator *g, const dnl_loom *loom)
{
    dnl_registers from = *loom->tile;
    int sets = loom->sets, rows = from.rows / sets;
    for (int tooth = 0; tooth < rows; tooth++) {
        uint64_t lanes = 0;
        for (int i = tooth; tooth && i < g->lanes; i += rows)
            lanes |= 1U << loom->place[i];
        dnl_emit_mask(g, DNL_MASK_COMB, lanes);
        for (int woven = 0; woven < from.rows; woven++) {
            int apart = (woven / sets * g->lanes + tooth) % rows * sets + woven % sets;
            uint8_t *to = &loom->tile->reg[loom->weaves ? woven : apart];
            int source = from.reg[loom->weaves ? apart : woven], before = *to;
            *to = (uint8_t)(tooth == 0 ? source : tooth == 1 ? dnl_take(g) : before);
            if (tooth && !dnl_is_avx512(g))
                dnl_x86_vvmi(g->x, DNL_VBLENDPS, *to, before, dnl_reg(source), (int)lanes);
            else if (tooth)
                dnl_x86_vvm(g->x, DNL_VBLENDMPS, *to, before,
                            dnl_masked(dnl_reg(source), DNL_MASK_COMB, false));
        }
    }
    dnl_give_tile(g, &from);
}

DNL_COLD static void dnl_emit_weave(dnl_generator *g, dnl_registers *tile, bool weaves)
{
    dnl_loom loom = {tile, weaves, 1, {0}};
    while (tile->rows / loom.sets % 2 == 0 && (tile->rows / loom.sets > 2 || !dnl_is_avx512(g)))
        loom.sets *= 2;
    int run = (int)dnl_max(4 / loom.sets, 1),
        parts = g->lanes / 4; /* a run of elements stays together */
    for (int i = 0; i < g->lanes; i++)
        loom.place[i] = i % run + i / run % parts * 4 + i / run / parts * run;
    bool blends = tile->rows / loom.sets > 2;

    for (int step = 1; !weaves && step < loom.sets; step *= 2)
        dnl_emit_quick_halving(g, &loom, step);
    if (blends && !weaves)
        dnl_emit_blending(g, &loom);
    dnl_emit_sorting(g, &loom);
    if (blends && weaves)
        dnl_emit_blending(g, &loom);
    for (int step = loom.sets / 2; weaves && step; step /= 2)
        dnl_emit_quick_halving(g, &loom, step);
}

/* Whether an operand's rows are woven: adjacent, and with no gap between columns. */
static inline bool dnl_is_woven(const dnl_generator *g, const dnl_layout *layout)
{
    int64_t rows = g->desc->rows;
    return g->desc->row_counts == DNL_ROWS_EXACT && rows > 1 &&
           rows <= dnl_most_woven_rows(g->lanes) && layout->col == rows * layout->row;
}

#endif
