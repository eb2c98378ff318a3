/* What the parts of the kernel generator share: the roles of the registers, the stack frame, the
 * addresses of operands, and counted loops. */
#ifndef DNL_X86_GENERATOR_H
#define DNL_X86_GENERATOR_H

#include "../kernel/kernel.h"
#include "encoder.h"

/* General registers. Under System V, a kernel saves only those from DNL_AHEAD on, if it uses them.
 */
enum {
    DNL_CALL = DNL_RDI, /* the dnl_call */
    DNL_ROW = DNL_RSI,  /* the first row of the tile */
    DNL_COL = DNL_R8,   /* and its first column */
    DNL_A = DNL_R9,     /* these two walk along k */
    DNL_B = DNL_R10,
    DNL_COUNTER = DNL_R11, /* of the innermost loop */
    DNL_TEMP = DNL_RCX,
    DNL_TERMS = DNL_RAX, /* in the batch loop: the terms left, and the next dnl_pair */
    DNL_PAIR = DNL_RDX,
    DNL_B_COPY = DNL_RDX, /* with a single term: where B is being packed to */
    DNL_LOADS = DNL_RAX,  /* outside it: the addresses that the epilogue reads and writes */
    DNL_STORES = DNL_RDX,
    DNL_AHEAD = DNL_RBX, /* the next line to prefetch, and the end of its row */
    DNL_AHEAD_END = DNL_R12,
    DNL_HELD = DNL_R12 /* and the next three, instead: see dnl_held_slots */
};

/* Mask registers. */
enum { DNL_MASK_COLS = 1, DNL_MASK_K = 2, DNL_MASK_SELECT = 3, DNL_MASK_COMB = 4 };

enum { DNL_MAX_VECTORS = 32, DNL_MOST_HELD = 4 };

/* The stack frame, from a 64-byte boundary. */
enum {
    DNL_FRAME_TILE = 0, /* the tile, while a long epilogue loops over it */
    DNL_FRAME_SAVED = DNL_FRAME_TILE + DNL_MAX_VECTORS * 64, /* Win64's xmm6 to xmm15 */
    DNL_FRAME_REGION = DNL_FRAME_SAVED + 10 * 16,            /* the region being prefetched */
    DNL_FRAME_ROWS_AHEAD = DNL_FRAME_REGION + 8,             /* and the rows left in it */
    DNL_FRAME_BYTES = (DNL_FRAME_ROWS_AHEAD + 8 + 63) / 64 * 64
};

static inline dnl_rm dnl_local(int offset)
{
    return dnl_mem(DNL_RSP, offset);
}

#define DNL_ARGUMENT(field) dnl_mem(DNL_CALL, offsetof(dnl_call, field))

typedef struct dnl_generator {
    dnl_x86 *x;
    const dnl_kernel_desc *desc;
    int lanes;
    uint32_t free; /* a bit for each vector register that is not in use */
    bool packing;  /* this row of tiles reads B's source, and packs it */
} dnl_generator;

/* One register tile: `rows` by `cols` elements, in `vectors` registers a row. */
typedef struct dnl_registers {
    int rows, cols, vectors;
    uint8_t reg[DNL_MAX_VECTORS]; /* row after row */
} dnl_registers;

static inline bool dnl_is_avx512(const dnl_generator *g)
{
    return g->lanes == 16;
}

/* How many of the lanes of a row's given vector hold columns. */
static inline int dnl_lanes_in(const dnl_generator *g, int cols, int vector)
{
    return (int)dnl_min(g->lanes, cols - vector * g->lanes);
}

/* A vector register that is not in use, until dnl_give has it back. */
static int dnl_take(dnl_generator *g)
{
    for (int reg = 0; reg < DNL_MAX_VECTORS; reg++) {
        if (g->free >> reg & 1) {
            g->free &= ~(1U << reg);
            return reg;
        }
    }
    dnl_x86_fail(g->x, "a kernel needs more vector registers than there are");
    return 0;
}

static inline void dnl_give(dnl_generator *g, int reg)
{
    g->free |= 1U << reg;
}

DNL_COLD static void dnl_give_tile(dnl_generator *g, const dnl_registers *tile)
{
    for (int i = 0; i < tile->rows * tile->vectors; i++)
        dnl_give(g, tile->reg[i]);
}

static void dnl_give_all(dnl_generator *g)
{
    g->free = dnl_is_avx512(g) ? 0xFFFFFFFF : 0xFFFF;
}

static int dnl_free_count(const dnl_generator *g)
{
    int count = 0;
    for (uint32_t bits = g->free; bits; bits &= bits - 1)
        count++;
    return count;
}

/* An instruction on the low 16 bytes clears the rest. */
DNL_COLD static void dnl_emit_zero(dnl_generator *g, int reg)
{
    dnl_x86_vvm(g->x, DNL_VXORPS, reg, reg, dnl_sized(dnl_reg(reg), 16));
}

DNL_COLD static int dnl_take_zero(dnl_generator *g)
{
    int reg = dnl_take(g);
    dnl_emit_zero(g, reg);
    return reg;
}

/* reg += index * stride */
DNL_COLD static void dnl_emit_offset(dnl_generator *g, int reg, int index, int64_t stride)
{
    if (stride == 1 || stride == 2 || stride == 4 || stride == 8) {
        dnl_x86_rm(g->x, DNL_X_LEA, reg,
                   dnl_indexed(reg, index, stride == 8 ? 3 : (int)stride / 2, 0));
    } else if (stride != 0) {
        dnl_x86_rmi(g->x, DNL_X_IMUL_I, DNL_TEMP, dnl_reg(index), stride);
        dnl_x86_rm(g->x, DNL_X_ADD, reg, dnl_reg(DNL_TEMP));
    }
}

/* Where there are many brief tiles, their loads would wait for an address that is itself loaded. So
 * a few slots stay in registers. Returns how many. */
DNL_COLD static int dnl_held_slots(const dnl_generator *g, int slots[DNL_MOST_HELD])
{
    enum { MANY_VECTORS = 48, FEW_STEPS = 64 };
    const dnl_kernel_desc *desc = g->desc;
    int step = desc->format.group * (desc->method == DNL_METHOD_DOT ? g->lanes : 1);
    bool many = desc->turned || desc->rows * dnl_div_up(desc->cols, g->lanes) >= MANY_VECTORS;
    slots[0] = DNL_SLOT_A;
    slots[1] = DNL_SLOT_DST;
    slots[2] = DNL_SLOT_B;
    slots[3] = desc->seed;
    if (!many || desc->k > (int64_t)FEW_STEPS * step || desc->method == DNL_METHOD_TILES ||
        desc->batch != DNL_BATCH_SINGLE || desc->prefetch_rate > 0)
        return 0;
    return desc->k == 0 ? 2 : 3 + (desc->seed != 0);
}

static inline dnl_rm dnl_slot_argument(int slot)
{
    return dnl_moved(DNL_ARGUMENT(slot), 8 * (int64_t)slot);
}

/* Points `reg` at the tile's corner in an operand with the given strides. */
DNL_COLD static void dnl_emit_corner(dnl_generator *g, int reg, int slot, int64_t row, int64_t col)
{
    dnl_rm start = dnl_slot_argument(slot);
    int held[DNL_MOST_HELD];
    for (int i = dnl_held_slots(g, held) - 1; i >= 0; i--)
        if (slot == held[i])
            start = dnl_reg(DNL_HELD + i);
    dnl_x86_rm(g->x, DNL_X_MOV, reg, start);
    dnl_emit_offset(g, reg, DNL_ROW, g->desc->rows > 1 ? row : 0);
    dnl_emit_offset(g, reg, DNL_COL, g->desc->cols > g->lanes ? col : 0);
}

static dnl_rm dnl_emit_address(dnl_generator *g, int reg, int slot)
{
    dnl_emit_corner(g, reg, slot, g->desc->layout[slot].row, g->desc->layout[slot].col);
    return dnl_mem(reg, 0);
}

/* The address of one vector of a tile, given that of its corner. */
static inline dnl_rm dnl_within(const dnl_generator *g, dnl_rm corner, const dnl_layout *layout,
                                int row, int vector)
{
    return dnl_moved(corner, row * layout->row + vector * layout->col * g->lanes);
}

/* Jumps ahead unless `rows` more rows, from DNL_ROW on, come before the row `end`. */
static dnl_label dnl_emit_skip_unless_rows_fit(dnl_x86 *x, int rows, dnl_rm end)
{
    dnl_x86_rm(x, DNL_X_LEA, DNL_TEMP, dnl_mem(DNL_ROW, rows));
    dnl_x86_rm(x, DNL_X_CMP, DNL_TEMP, end);
    return dnl_x86_jump_ahead(x, DNL_IF_GREATER);
}

/* A loop that runs as many times as `counter` says, which may be none. */
typedef struct dnl_loop {
    int counter;
    dnl_label skip, top;
} dnl_loop;

DNL_COLD static dnl_loop dnl_emit_loop(dnl_generator *g, int counter, dnl_rm count)
{
    dnl_loop loop = {counter, 0, 0};
    dnl_x86_rm(g->x, DNL_X_MOV, counter, count);
    dnl_x86_ri(g->x, DNL_X_CMP_I, counter, 0);
    loop.skip = loop.top = dnl_x86_jump_ahead(g->x, DNL_IF_ZERO);
    return loop;
}

/* A loop that runs `count` times, at least once. */
DNL_COLD static dnl_loop dnl_emit_fixed_loop(dnl_generator *g, int counter, int64_t count)
{
    dnl_x86_ri(g->x, DNL_X_MOV_I, counter, count);
    dnl_loop loop = {counter, 0, dnl_x86_here(g->x)};
    return loop;
}

DNL_COLD static void dnl_emit_loop_end(dnl_generator *g, dnl_loop loop)
{
    dnl_x86_ri(g->x, DNL_X_SUB_I, loop.counter, 1);
    dnl_x86_jump(g->x, DNL_IF_NOT_ZERO, loop.top);
    if (loop.skip)
        dnl_x86_land(g->x, loop.skip);
}

#endif
