/* The epilogue of a product whose output is adjacent down the columns, which is how a product with
 * few columns gets its rows into the lanes.
 *
 * The tile goes to the stack, and comes back transposed, one vector's width at a time. The program
 * then runs as it would in a kernel with rows and columns exchanged. */
#ifndef DNL_X86_TURN_H
#define DNL_X86_TURN_H

#include "epilogue.h"
#include "transpose.h"

enum { DNL_TURNING_BYTES = DNL_MAX_VECTORS * 64 };

/* Partial sums are stored as they are. */
static inline bool dnl_turns(const dnl_kernel_desc *desc)
{
    return desc->turned && desc->program->steps[desc->program->count - 1].slot == DNL_SLOT_DST;
}

/* Describes the exchanged kernel, whose slot A is the tile's copy. Returns whether all that the
 * program loads and stores is woven, so that a transposed tile is just one long row. */
DNL_COLD static bool dnl_describe_turned(const dnl_generator *g, const dnl_registers *tile,
                                         dnl_kernel_desc *turned)
{
    const dnl_kernel_desc *desc = g->desc;
    bool woven = tile->rows == desc->rows;
    for (int i = 0; i < desc->program->count; i++) {
        const dnl_step *step = &desc->program->steps[i];
        if (step->op != DNL_LANE_LOAD && step->op != DNL_LANE_STORE)
            continue;
        const dnl_layout *layout = &desc->layout[step->slot];
        dnl_layout exchanged = {layout->col, layout->row, false};
        turned->layout[step->slot] = exchanged;
        woven = woven && dnl_is_woven(g, layout);
    }
    turned->layout[DNL_SLOT_A].row = 4;
    turned->layout[DNL_SLOT_A].col = (int64_t)tile->vectors * g->x->width;
    turned->format.a = DNL_F32;
    turned->rows = turned->cols = DNL_MAX_VECTORS; /* several tiles, and no tail of its own */
    return woven;
}

/* Finishes `cols` of the tile's columns, from the copy's byte DNL_B on. */
DNL_COLD static void dnl_emit_turned_part(dnl_lowering *l, int rows, int cols, bool woven)
{
    dnl_generator *g = l->g;
    dnl_rm copy = dnl_indexed(DNL_RSP, DNL_B, 0, DNL_FRAME_BYTES);
    dnl_registers part = {
        woven ? rows : (int)dnl_round_up(cols, 4), woven ? rows * cols : rows, 1, {0}};
    dnl_give_all(g);
    if (woven) {
        for (int row = 0; row < rows; row++) {
            part.reg[row] = (uint8_t)dnl_take(g);
            dnl_x86_vm(g->x, DNL_VMOVUPS, part.reg[row],
                       dnl_moved(copy, row * g->desc->layout[DNL_SLOT_A].col));
        }
        dnl_emit_weave(g, &part, true);
    } else {
        dnl_emit_transposed_tile(g, &part, copy);
    }
    part.rows = woven ? 1 : cols;
    part.vectors = (int)dnl_div_up(part.cols, g->lanes);
    dnl_emit_tail_mask(g, DNL_MASK_K, part.cols);
    dnl_emit_epilogue(l, &part);
}

DNL_COLD static void dnl_emit_exchange(dnl_x86 *x)
{
    dnl_x86_rm(x, DNL_X_MOV, DNL_TEMP, dnl_reg(DNL_ROW));
    dnl_x86_rm(x, DNL_X_MOV, DNL_ROW, dnl_reg(DNL_COL));
    dnl_x86_rm(x, DNL_X_MOV, DNL_COL, dnl_reg(DNL_TEMP));
}

DNL_COLD static void dnl_emit_turned_epilogue(dnl_lowering *l, const dnl_registers *tile)
{
    dnl_generator *g = l->g;
    dnl_x86 *x = g->x;
    const dnl_kernel_desc *desc = g->desc;
    dnl_kernel_desc turned = *desc;
    bool woven = dnl_describe_turned(g, tile, &turned);
    int whole = tile->cols / g->lanes * g->lanes;
    DNL_MARK(x, "copy the tile to the stack, to read it back transposed");
    dnl_emit_tile_copy(g, tile, dnl_local(DNL_FRAME_BYTES));
    dnl_emit_exchange(x);
    g->desc = &turned;

    dnl_x86_ri(x, DNL_X_MOV_I, DNL_B, 0);
    if (whole) {
        dnl_label top = dnl_x86_here(x);
        dnl_emit_turned_part(l, tile->rows, g->lanes, woven);
        dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, g->lanes);
        dnl_x86_ri(x, DNL_X_ADD_I, DNL_B, x->width);
        dnl_x86_ri(x, DNL_X_CMP_I, DNL_B, (int64_t)4 * whole);
        dnl_x86_jump(x, DNL_IF_LESS, top);
    }
    if (tile->cols > whole)
        dnl_emit_turned_part(l, tile->rows, tile->cols - whole, woven);
    dnl_x86_ri(x, DNL_X_SUB_I, DNL_ROW, whole);

    g->desc = desc;
    dnl_emit_exchange(x);
}

#endif
