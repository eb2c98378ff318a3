/* The BRGEMM on AMX: eight tile registers of up to 16 rows by 64 bytes, and a multiply that adds
 * the product of two of them to a third. A block of dst is two tiles by two, so that a step along k
 * does four multiplies for four loads:
 *
 *                  [ b0  | b1  ]      a row of B's tile holds one group of k for 16 columns
 *       [ a0 ]     [ s00 | s01 ]
 *       [ a1 ]     [ s10 | s11 ]
 *
 * A tile's shape is not in the instructions but in a configuration, which is slow to load and
 * clears the sums. So a call loads one, and no tail gets its own: k is padded to whole steps, B to
 * whole tiles, and a last tile of rows that would pass the end of A moves up over rows that are
 * already done.
 *
 * Vector instructions cannot read a tile, so a block's sums go to the stack. There they are
 * pending, and each step of the next block runs the epilogue on a few rows of them, in the shadow
 * of its multiplies. */
#ifndef DNL_X86_AMX_H
#define DNL_X86_AMX_H

#include "function.h"

enum {
    DNL_AMX_ROWS = 16,
    DNL_AMX_COLS = 16,
    DNL_AMX_ROW_BYTES = 64,
    DNL_SUMS_ROW = 2 * DNL_AMX_ROW_BYTES, /* the stride of the pending sums */
    DNL_ROWS_A_PASS = 2,                  /* of the epilogue, to have four vectors in flight */
    DNL_LARGEST_B_IN_L1 = 24 << 10        /* half of that cache, leaving the rest to A */
};

/* Tile registers. The sums of tile (i, j) are in DNL_TMM_SUMS + 2 * i + j. */
enum { DNL_TMM_SUMS = 0, DNL_TMM_A = 4, DNL_TMM_B = 6, DNL_TMM_COUNT = 8 };

/* The rest of the stack frame. */
enum {
    /* The rows from DNL_ROW to the block's last tile, and the same as bytes of A. */
    DNL_FRAME_LAST_TILE = DNL_FRAME_BYTES,
    DNL_FRAME_LAST_TILE_A = DNL_FRAME_LAST_TILE + 8,
    /* What is left of the pending block: its rows, its first column, and its next row of sums. */
    DNL_FRAME_PENDING_ROW = DNL_FRAME_LAST_TILE_A + 8,
    DNL_FRAME_PENDING_END = DNL_FRAME_PENDING_ROW + 8,
    DNL_FRAME_PENDING_COL = DNL_FRAME_PENDING_END + 8,
    DNL_FRAME_PENDING_SUMS = DNL_FRAME_PENDING_COL + 8,
    /* A tile that has moved up may start above its block, so there is room before the sums. */
    DNL_FRAME_SUMS = DNL_FRAME_BYTES + DNL_CACHE_LINE + DNL_AMX_ROWS * DNL_SUMS_ROW,
    DNL_AMX_FRAME_BYTES = DNL_FRAME_SUMS + 2 * DNL_AMX_ROWS * DNL_SUMS_ROW
};

typedef struct dnl_amx {
    dnl_generator *g;
    int height;         /* of a tile, unless a call brings fewer rows than that */
    int down, across;   /* the tiles in the block being written: 1 or 2 each way */
    dnl_label finisher; /* the subroutine that runs the epilogue */
} dnl_amx;

/* reg = min(reg, limit) */
DNL_COLD static void dnl_emit_min(dnl_x86 *x, int reg, dnl_rm limit)
{
    dnl_x86_rm(x, DNL_X_CMP, reg, limit);
    dnl_x86_rm(x, DNL_X_CMOVG, reg, limit);
}

/* ---- Configuration --------------------------------------------------------------------------- */

/* What ldtilecfg reads. */
typedef struct dnl_tile_config {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} dnl_tile_config;

static dnl_tile_config dnl_tile_config_for(const dnl_kernel_desc *desc, int height)
{
    int groups = desc->granule / desc->format.group;
    dnl_tile_config config;
    DNL_CLEAR(config);
    config.palette = 1;
    for (int tile = 0; tile < DNL_TMM_COUNT; tile++) {
        bool is_b = tile >= DNL_TMM_B, is_a = tile >= DNL_TMM_A && !is_b;
        config.rows[tile] = (uint8_t)(is_b ? groups : height);
        config.row_bytes[tile] = (uint16_t)(is_a ? 4 * groups : (int)DNL_AMX_ROW_BYTES);
    }
    return config;
}

/* This also makes the sums zero. */
DNL_COLD static void dnl_emit_configure(const dnl_amx *amx)
{
    dnl_x86 *x = amx->g->x;
    const dnl_kernel_desc *desc = amx->g->desc;
    dnl_tile_config configs[DNL_AMX_ROWS];
    DNL_MARK(x, "configure the tiles");
    if (desc->row_counts == DNL_ROWS_EXACT) {
        configs[0] = dnl_tile_config_for(desc, amx->height);
        dnl_x86_tm(x, DNL_LDTILECFG, 0, dnl_x86_constant(x, configs, sizeof configs[0]));
        return;
    }
    /* A call with too few rows for a whole tile picks a lower one. */
    for (int i = 0; i < DNL_AMX_ROWS; i++)
        configs[i] = dnl_tile_config_for(desc, i + 1);
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_TEMP, amx->height);
    dnl_emit_min(x, DNL_TEMP, DNL_ARGUMENT(rows));
    dnl_x86_rmi(x, DNL_X_IMUL_I, DNL_TEMP, dnl_reg(DNL_TEMP), sizeof configs[0]);
    dnl_x86_rm(x, DNL_X_LEA, DNL_LOADS, dnl_x86_constant(x, configs, sizeof configs));
    dnl_x86_tm(x, DNL_LDTILECFG, 0,
               dnl_indexed(DNL_LOADS, DNL_TEMP, 0, -(int64_t)sizeof configs[0]));
}

/* ---- The epilogue ---------------------------------------------------------------------------- */

/* Within the finisher: the next row of sums, and the row to stop at. */
enum { DNL_SUMS = DNL_A, DNL_STOP = DNL_B };

/* The next block lies to the right. Asking for its lines from here spreads the requests out. */
DNL_COLD static void dnl_emit_prefetch_next_block(dnl_generator *g, const dnl_registers *tile)
{
    dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_COL, g->desc->nr);
    dnl_emit_prefetch_output(g, tile);
    dnl_x86_ri(g->x, DNL_X_SUB_I, DNL_COL, g->desc->nr);
}

/* Finishes `rows` rows at a time, for as long as they fit before DNL_STOP. */
DNL_COLD static void dnl_emit_finish_rows(dnl_lowering *epilogue, int rows, int cols)
{
    dnl_generator *g = epilogue->g;
    dnl_x86 *x = g->x;
    dnl_registers tile = {rows, cols, (int)dnl_div_up(cols, g->lanes), {0}};
    dnl_label top = dnl_x86_here(x);
    dnl_label done = dnl_emit_skip_unless_rows_fit(x, rows, dnl_reg(DNL_STOP));

    DNL_MARK(x, "load pending sums");
    dnl_give_all(g);
    for (int i = 0; i < rows * tile.vectors; i++) {
        int offset = i / tile.vectors * DNL_SUMS_ROW + i % tile.vectors * DNL_AMX_ROW_BYTES;
        tile.reg[i] = (uint8_t)dnl_take(g);
        dnl_x86_vm(x, DNL_VMOVUPS, tile.reg[i], dnl_mem(DNL_SUMS, offset));
    }
    if (g->desc->resumes)
        dnl_emit_add_partials(g, &tile);
    dnl_emit_program_rows(epilogue, &tile, rows, NULL);
    if (g->desc->prefetch_rate > 0 && cols == g->desc->nr)
        dnl_emit_prefetch_next_block(g, &tile);

    DNL_MARK(x, "on to the next pending rows");
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_SUMS, (int64_t)rows * DNL_SUMS_ROW);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, rows);
    dnl_x86_jump(x, DNL_ALWAYS, top);
    dnl_x86_land(x, done);
}

/* The same for all the rows, if the pending block is one of those with `cols` columns. */
DNL_COLD static void dnl_emit_finish_block(dnl_lowering *epilogue, int cols, bool is_tail)
{
    dnl_x86 *x = epilogue->g->x;
    const dnl_kernel_desc *desc = epilogue->g->desc;
    dnl_x86_ri(x, DNL_X_CMP_I, DNL_COL, desc->cols / desc->nr * desc->nr);
    dnl_label other = dnl_x86_jump_ahead(x, is_tail ? DNL_IF_NOT_ZERO : DNL_IF_ZERO);
    if (desc->rows >= DNL_ROWS_A_PASS)
        dnl_emit_finish_rows(epilogue, DNL_ROWS_A_PASS, cols);
    if (desc->row_counts != DNL_ROWS_EXACT || desc->rows % DNL_ROWS_A_PASS)
        dnl_emit_finish_rows(epilogue, 1, cols);
    dnl_x86_land(x, other);
}

/* The subroutine that finishes the pending rows before the one in DNL_TEMP. Every loop calls it, so
 * the epilogue is written once, and it keeps their registers. */
DNL_COLD static dnl_label dnl_emit_finisher(dnl_generator *g)
{
    static const int kept[] = {DNL_ROW, DNL_COL, DNL_A, DNL_B, DNL_COUNTER, DNL_TERMS, DNL_PAIR};
    const int pushed = 8 * (1 + DNL_COUNT(kept)); /* with the return address */
    const dnl_kernel_desc *desc = g->desc;
    dnl_x86 *x = g->x;
    dnl_lowering epilogue;
    dnl_prepare_lowering(&epilogue, g, desc->program);

    dnl_label start = dnl_x86_here(x);
    DNL_MARK(x, "FINISHER: a subroutine that runs the epilogue on pending rows");
    for (int i = 0; i < DNL_COUNT(kept); i++)
        dnl_x86_m(x, DNL_X_PUSH, dnl_reg(kept[i]));
    dnl_x86_rm(x, DNL_X_MOV, DNL_STOP, dnl_reg(DNL_TEMP));
    dnl_emit_min(x, DNL_STOP, dnl_local(pushed + DNL_FRAME_PENDING_END));
    dnl_x86_rm(x, DNL_X_MOV, DNL_ROW, dnl_local(pushed + DNL_FRAME_PENDING_ROW));
    dnl_x86_rm(x, DNL_X_MOV, DNL_COL, dnl_local(pushed + DNL_FRAME_PENDING_COL));
    dnl_x86_rm(x, DNL_X_MOV, DNL_SUMS, dnl_local(pushed + DNL_FRAME_PENDING_SUMS));

    if (desc->cols >= desc->nr)
        dnl_emit_finish_block(&epilogue, desc->nr, false);
    if (desc->cols % desc->nr)
        dnl_emit_finish_block(&epilogue, (int)(desc->cols % desc->nr), true);

    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(pushed + DNL_FRAME_PENDING_ROW), DNL_ROW);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(pushed + DNL_FRAME_PENDING_SUMS), DNL_SUMS);
    for (int i = DNL_COUNT(kept) - 1; i >= 0; i--)
        dnl_x86_m(x, DNL_X_POP, dnl_reg(kept[i]));
    dnl_x86_bare(x, DNL_X_RET);
    return start;
}

/* Finishes one of `parts` equal shares of a block, if any of it is still pending. */
DNL_COLD static void dnl_emit_finish_share(const dnl_amx *amx, int64_t parts)
{
    dnl_x86 *x = amx->g->x;
    int64_t rows = dnl_round_up(dnl_div_up(2 * (int64_t)amx->height, parts), DNL_ROWS_A_PASS);
    DNL_MARK(x, "finish up to %d pending rows", (int)rows);
    dnl_x86_rm(x, DNL_X_MOV, DNL_TEMP, dnl_local(DNL_FRAME_PENDING_ROW));
    dnl_x86_rm(x, DNL_X_CMP, DNL_TEMP, dnl_local(DNL_FRAME_PENDING_END));
    dnl_label none = dnl_x86_jump_ahead(x, DNL_IF_ZERO);
    dnl_x86_ri(x, DNL_X_ADD_I, DNL_TEMP, rows);
    dnl_x86_call(x, amx->finisher);
    dnl_x86_land(x, none);
}

/* ---- Blocks ---------------------------------------------------------------------------------- */

static dnl_vector_op dnl_tile_multiply(dnl_format format)
{
    if (format.a == DNL_S8)
        return format.b == DNL_S8 ? DNL_TDPBSSD : DNL_TDPBSUD;
    if (format.a == DNL_U8)
        return format.b == DNL_S8 ? DNL_TDPBUSD : DNL_TDPBUUD;
    return format.a == DNL_F16 ? DNL_TDPFP16PS : DNL_TDPBF16PS;
}

/* A tile's address is that of its first row, with the stride as the index. */
DNL_COLD static void dnl_emit_tile_move(dnl_x86 *x, dnl_vector_op op, int tile, dnl_rm at,
                                        int64_t stride)
{
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_TEMP, stride);
    dnl_x86_tm(x, op, tile, dnl_indexed(at.base, DNL_TEMP, 0, at.offset));
}

/* One step along k. Tiles are not renamed, so a load waits for the last multiply that read its
 * register. Each therefore comes as late as it can, and runs behind the multiply before it. */
DNL_COLD static void dnl_emit_amx_step(dnl_generator *g, const void *state, int step)
{
    const dnl_amx *amx = (const dnl_amx *)state;
    const dnl_kernel_desc *desc = g->desc;
    const dnl_layout *a = &desc->layout[DNL_SLOT_A], *b = &desc->layout[DNL_SLOT_B];
    dnl_x86 *x = g->x;
    int64_t k = (int64_t)step * desc->granule / desc->format.group;
    /* A comes back for every block of the row. The hint keeps a large B from pushing it out. */
    bool streams = desc->k * desc->cols * dnl_type_size(desc->format.b) > DNL_LARGEST_B_IN_L1;

    for (int i = 0; i < amx->down; i++) {
        bool last = i == amx->down - 1;
        if (last)
            dnl_x86_rm(x, DNL_X_ADD, DNL_A, dnl_local(DNL_FRAME_LAST_TILE_A));
        dnl_emit_tile_move(x, DNL_TILELOADD, DNL_TMM_A + i, dnl_mem(DNL_A, k * a->col), a->row);
        if (last)
            dnl_x86_rm(x, DNL_X_SUB, DNL_A, dnl_local(DNL_FRAME_LAST_TILE_A));

        for (int j = 0; j < amx->across; j++) {
            if (i == 0)
                dnl_emit_tile_move(x, streams ? DNL_TILELOADDT1 : DNL_TILELOADD, DNL_TMM_B + j,
                                   dnl_within(g, dnl_mem(DNL_B, 0), b, (int)k, j), b->row);
            dnl_x86_ttt(x, dnl_tile_multiply(desc->format), DNL_TMM_SUMS + 2 * i + j, DNL_TMM_A + i,
                        DNL_TMM_B + j);
        }
    }
    dnl_emit_finish_share(amx, desc->k / desc->granule);
}

/* Makes the block the pending one, and clears its tiles for the next. Where two tiles overlap, they
 * store the same sums. */
DNL_COLD static void dnl_emit_hand_over(const dnl_amx *amx)
{
    dnl_x86 *x = amx->g->x;
    DNL_MARK(x, "store the sums, which are now pending");
    dnl_x86_rm(x, DNL_X_LEA, DNL_STORES, dnl_local(DNL_FRAME_SUMS));
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_SUMS), DNL_STORES);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_COL), DNL_COL);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_ROW), DNL_ROW);
    dnl_x86_rm(x, DNL_X_LEA, DNL_TEMP, dnl_mem(DNL_ROW, 2 * (int64_t)amx->height));
    dnl_emit_min(x, DNL_TEMP, DNL_ARGUMENT(rows));
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_END), DNL_TEMP);

    for (int i = 0; i < amx->down; i++) {
        if (i == amx->down - 1) {
            dnl_x86_rmi(x, DNL_X_IMUL_I, DNL_TEMP, dnl_local(DNL_FRAME_LAST_TILE), DNL_SUMS_ROW);
            dnl_x86_rm(x, DNL_X_ADD, DNL_STORES, dnl_reg(DNL_TEMP));
        }
        for (int j = 0; j < amx->across; j++) {
            int tile = DNL_TMM_SUMS + 2 * i + j;
            dnl_emit_tile_move(x, DNL_TILESTORED_TO, tile,
                               dnl_mem(DNL_STORES, (int64_t)j * DNL_AMX_ROW_BYTES), DNL_SUMS_ROW);
            dnl_x86_t(x, DNL_TILEZERO, tile);
        }
    }
}

DNL_COLD static void dnl_emit_amx_block(dnl_amx *amx, int64_t cols)
{
    const dnl_kernel_desc *desc = amx->g->desc;
    int groups = desc->granule / desc->format.group;
    amx->across = (int)dnl_div_up(cols, DNL_AMX_COLS);
    dnl_walk walk = {desc->k / desc->granule,
                     groups * desc->layout[DNL_SLOT_A].col,
                     groups * desc->layout[DNL_SLOT_B].row,
                     amx->down * amx->across * amx->height * groups, /* as if by vectors */
                     amx->across,
                     1,
                     dnl_emit_amx_step,
                     amx};
    DNL_MARK(amx->g->x, "BLOCK of %d x %d tiles", amx->down, amx->across);
    dnl_emit_terms(amx->g, &walk);
    if (desc->batch != DNL_BATCH_SINGLE) /* with no terms, no step has taken its share */
        dnl_emit_finish_share(amx, 1);
    dnl_emit_hand_over(amx);
    DNL_MARK(amx->g->x, "on to the next block");
}

/* Finds the block's last tile: at its usual place, or higher if the call's rows end before it does,
 * but never above the first row of all. */
DNL_COLD static void dnl_emit_place_last_tile(const dnl_amx *amx)
{
    dnl_x86 *x = amx->g->x;
    dnl_x86_rm(x, DNL_X_MOV, DNL_LOADS, DNL_ARGUMENT(rows));
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_TEMP, 0);
    dnl_x86_ri(x, DNL_X_SUB_I, DNL_LOADS, amx->height);
    dnl_x86_rm(x, DNL_X_CMOVL, DNL_LOADS, dnl_reg(DNL_TEMP));
    dnl_x86_rm(x, DNL_X_SUB, DNL_LOADS, dnl_reg(DNL_ROW));
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_TEMP, (int64_t)(amx->down - 1) * amx->height);
    dnl_emit_min(x, DNL_TEMP, dnl_reg(DNL_LOADS));
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_LAST_TILE), DNL_TEMP);
    dnl_x86_rmi(x, DNL_X_IMUL_I, DNL_TEMP, dnl_reg(DNL_TEMP), amx->g->desc->layout[DNL_SLOT_A].row);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_LAST_TILE_A), DNL_TEMP);
}

/* Rows of blocks that are `down` tiles high, for as long as the last of those has a row to do. */
DNL_COLD static void dnl_emit_amx_rows(dnl_amx *amx, int down)
{
    dnl_x86 *x = amx->g->x;
    const dnl_kernel_desc *desc = amx->g->desc;
    int64_t whole = desc->cols / desc->nr * desc->nr;
    amx->down = down;

    dnl_label top = dnl_x86_here(x);
    dnl_label done =
        dnl_emit_skip_unless_rows_fit(x, (down - 1) * amx->height + 1, DNL_ARGUMENT(rows));
    dnl_emit_place_last_tile(amx);

    dnl_x86_ri(x, DNL_X_MOV_I, DNL_COL, 0);
    if (whole) {
        dnl_label next = dnl_x86_here(x);
        dnl_emit_amx_block(amx, desc->nr);
        dnl_x86_ri(x, DNL_X_ADD_I, DNL_COL, desc->nr);
        dnl_x86_ri(x, DNL_X_CMP_I, DNL_COL, whole);
        dnl_x86_jump(x, DNL_IF_LESS, next);
    }
    if (desc->cols > whole)
        dnl_emit_amx_block(amx, desc->cols - whole);

    dnl_x86_ri(x, DNL_X_ADD_I, DNL_ROW, (int64_t)down * amx->height);
    dnl_x86_jump(x, DNL_ALWAYS, top);
    dnl_x86_land(x, done);
}

/* Returns where the function starts. k must not be 0. */
DNL_COLD static dnl_label dnl_emit_amx_kernel(dnl_x86 *x, const dnl_kernel_desc *desc,
                                              dnl_convention convention)
{
    dnl_generator g = {x, desc, DNL_AMX_COLS, 0, false};
    bool exact = desc->row_counts == DNL_ROWS_EXACT;
    /* Known rows are shared evenly, so that little is done twice: 20 are two tiles of 10. */
    int64_t tiles = dnl_div_up(desc->rows, DNL_AMX_ROWS);
    int64_t height = exact ? dnl_div_up(desc->rows, tiles) : dnl_min(desc->rows, DNL_AMX_ROWS);
    dnl_amx amx = {&g, (int)height, 0, 0, dnl_emit_finisher(&g)};

    dnl_label start = dnl_emit_entry(&g, convention, (int)DNL_AMX_FRAME_BYTES - DNL_FRAME_BYTES);
    dnl_emit_configure(&amx);
    DNL_MARK(x, "set up the loops over blocks");
    dnl_emit_tail_mask(&g, DNL_MASK_COLS, desc->cols);
    if (desc->prefetch_rate > 0)
        dnl_emit_prefetch_start(&g);
    dnl_x86_ri(x, DNL_X_MOV_I, DNL_ROW, 0);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_ROW), DNL_ROW);
    dnl_x86_mr(x, DNL_X_MOV_TO, dnl_local(DNL_FRAME_PENDING_END), DNL_ROW);

    if (tiles > 1)
        dnl_emit_amx_rows(&amx, 2);
    if (tiles % 2 || !exact)
        dnl_emit_amx_rows(&amx, 1);
    DNL_MARK(x, "release the tiles");
    /* Tiles in use add 8 KiB to each switch of threads, and keep the core from deep sleep. */
    dnl_x86_t(x, DNL_TILERELEASE, 0);
    dnl_emit_finish_share(&amx, 1);
    dnl_emit_exit(&g, convention);
    return start;
}

#endif
