/* What the two vector products share: the multiply step for each format, loading B, and the loop
 * along k. */
#ifndef DNL_X86_MULTIPLY_H
#define DNL_X86_MULTIPLY_H

#include "../lanes/convert.h"
#include "lanes.h"
#include "prefetch.h"

/* Each lane of an operand holds one group of neighbours along k:
 *
 *     A       B                   group   sum += a * b by
 *     f32     f32, or narrower    1       vfmadd231ps, after widening B
 *     bf16    bf16                2       vdpbf16ps
 *     u8, s8  s8, u8              4       vpdpbusd, whose first factor is the unsigned one
 *     s16     s8 or u8            2       vpmaddwd and vpaddd, which cannot saturate
 */
DNL_COLD static void dnl_emit_multiply(dnl_generator *g, int sum, dnl_rm a, dnl_rm b)
{
    dnl_type type = g->desc->format.a;
    bool a_first = dnl_is_int8(type) ? type == DNL_U8 : a.place == DNL_IN_REGISTER;
    int first = a_first ? a.base : b.base;
    dnl_rm second = a_first ? b : a;

    if (type == DNL_S16) {
        int products = dnl_take(g);
        dnl_x86_vvm(g->x, DNL_VPMADDWD, products, first, second);
        dnl_x86_vvv(g->x, DNL_VPADDD, sum, sum, products);
        dnl_give(g, products);
    } else {
        dnl_vector_op op = type == DNL_F32    ? DNL_VFMADD231PS
                           : type == DNL_BF16 ? DNL_VDPBF16PS
                                              : DNL_VPDPBUSD;
        dnl_x86_vvm(g->x, op, sum, first, second);
    }
}

static bool dnl_widens_b(dnl_format format)
{
    return format.group * dnl_type_size(format.b) < 4;
}

/* The registers that the step needs for itself. */
static int dnl_multiply_registers(dnl_format format)
{
    return format.a == DNL_S16 ? 1 : dnl_is_fp8(format.b) ? 3 : 0;
}

/* The vector instructions in one step of a tile. */
DNL_COLD static double dnl_step_instructions(dnl_format format, int rows, int vectors)
{
    double widening = !dnl_widens_b(format) ? 0 : dnl_is_fp8(format.b) ? 5 : 2;
    return vectors * (rows * (format.a == DNL_S16 ? 2 : 1) + widening);
}

static inline dnl_vector_op dnl_sum_addition(const dnl_generator *g)
{
    return dnl_is_integer(g->desc->format.a) ? DNL_VPADDD : DNL_VADDPS;
}

DNL_COLD static void dnl_emit_add_into(dnl_generator *g, int sum, int other)
{
    dnl_x86_vvv(g->x, dnl_sum_addition(g), sum, sum, other);
    dnl_give(g, other);
}

static int dnl_emit_widen(dnl_generator *g, int reg, dnl_type type)
{
    dnl_step steps[32];
    dnl_program program = dnl_program_in(steps, DNL_COUNT(steps));
    dnl_lane_widen(&program, type, dnl_lane_input(&program));

    dnl_lowering lowering;
    dnl_spot spot = {0, 0, g->lanes, reg};
    int aimed[2] = {-1, -1};
    dnl_prepare_lowering(&lowering, g, &program);
    dnl_lower_program(&lowering, &spot, 1, aimed);
    return spot.reg;
}

/* Gives `count` adjacent groups of B as a factor. If it is `shared` by several multiplies, or
 * cannot be read from memory as it is, it gets a register: pass it to dnl_drop afterwards. */
DNL_COLD static dnl_rm dnl_emit_b_vector(dnl_generator *g, dnl_rm at, int count, bool shared)
{
    dnl_format format = g->desc->format;
    int size = format.group * dnl_type_size(format.b);
    dnl_span span = {at, size, count, size};
    if (dnl_is_whole_vector(g, span) && !shared && format.b != DNL_U8)
        return at;

    int reg = dnl_take(g);
    if (!dnl_widens_b(format)) {
        dnl_emit_load(g, reg, span, DNL_VMOVUPS);
    } else if (format.a == DNL_S16) {
        dnl_emit_load(g, reg, span, format.b == DNL_S8 ? DNL_VPMOVSXBW : DNL_VPMOVZXBW);
    } else if (format.b == DNL_F16) {
        dnl_emit_load(g, reg, span, DNL_VCVTPH2PS);
    } else {
        dnl_emit_load(g, reg, span, dnl_extension(format.b));
        reg = dnl_emit_widen(g, reg, format.b);
    }
    return dnl_reg(reg);
}

static void dnl_drop(dnl_generator *g, dnl_rm factor)
{
    if (factor.place == DNL_IN_REGISTER)
        dnl_give(g, factor.base);
}

static inline int64_t dnl_b_source_step(const dnl_kernel_desc *desc)
{
    return desc->b_source_row * desc->format.group;
}

/* A walk along k, from the addresses in DNL_A and DNL_B. */
typedef struct dnl_walk {
    int64_t steps;
    int64_t a_step, b_step;  /* bytes */
    int multiplies, b_loads; /* in a step */
    int chains;              /* step i adds to the sums of chain i % chains */
    void (*emit_step)(dnl_generator *g, const void *sums, int step);
    const void *sums;
} dnl_walk;

/* Enough multiplies each time round the loop to hide its own instructions. */
enum { DNL_MULTIPLIES_A_PASS = 96, DNL_MAX_UNROLL = 8 };
/* The L1 prefetcher follows each load instruction by itself, and loses track of more than this. */
enum { DNL_B_LOADS_A_PASS = 16 };

/* The steps left over are written out after the loop, so a slightly shorter pass may save code. */
DNL_COLD static int dnl_choose_unroll(const dnl_walk *walk, bool prefetches)
{
    int64_t wanted = dnl_min(DNL_MAX_UNROLL, dnl_div_up(DNL_MULTIPLIES_A_PASS, walk->multiplies));
    wanted = dnl_min(wanted, dnl_max(DNL_B_LOADS_A_PASS / walk->b_loads, 1));
    int best = (int)dnl_round_up(wanted, walk->chains);
    for (int unroll = best - walk->chains; !prefetches && 2 * unroll >= wanted;
         unroll -= walk->chains)
        if (walk->steps % unroll < walk->steps % best)
            best = unroll;
    return best;
}

/* Without a loop along k, each load moves by one stride from tile to tile, which suits the L1
 * prefetcher. Where a few rows wait for B to come from L2, that is worth as much code as the cache
 * of decoded instructions holds. A block of a longer k may wait for memory, and gains less. */
DNL_COLD static bool dnl_writes_out(const dnl_generator *g, const dnl_walk *walk)
{
    enum {
        FEW_ROWS = 48,
        FEWEST_TILES = 3,
        SMALLEST_L1 = 32768,
        LONG_PANEL = 8192,
        MOST_INSTRUCTIONS = 1100
    };
    const dnl_kernel_desc *desc = g->desc;
    int vectors = desc->method == DNL_METHOD_DOT ? g->lanes : walk->b_loads; /* in the whole tile */
    double step = dnl_step_instructions(desc->format, walk->multiplies / walk->b_loads, vectors);
    bool from_l2 = g->packing || desc->cols * desc->k * dnl_type_size(desc->format.b) > SMALLEST_L1;
    /* Short packed panels are already one stream. */
    bool one_stream = !g->packing && desc->layout[DNL_SLOT_B].padded && desc->b_panel < LONG_PANEL;
    return from_l2 && !one_stream && desc->batch == DNL_BATCH_SINGLE && desc->rows <= FEW_ROWS &&
           desc->cols >= (int64_t)FEWEST_TILES * desc->nr &&
           (double)walk->steps * step * (desc->resumes ? 4 : 1) <= (int)MOST_INSTRUCTIONS;
}

/* Returns how many steps DNL_A and DNL_B have moved on. The others were reached by offsets. */
DNL_COLD static int64_t dnl_emit_walk(dnl_generator *g, const dnl_walk *walk)
{
    const dnl_kernel_desc *desc = g->desc;
    int unroll = dnl_choose_unroll(walk, desc->prefetch_rate > 0);
    int64_t passes = walk->steps / unroll < 2 || dnl_writes_out(g, walk) ? 0 : walk->steps / unroll;
    double step_bytes =
        (double)walk->multiplies * g->lanes * desc->format.group * desc->prefetch_rate;

    if (passes) {
        DNL_MARK(g->x, "k loop: %d passes of %d steps", (int)passes, unroll);
        dnl_loop loop = dnl_emit_fixed_loop(g, DNL_COUNTER, passes);
        if (desc->prefetch_rate > 0)
            dnl_emit_prefetch(g, unroll * step_bytes);
        for (int step = 0; step < unroll; step++) {
            DNL_MARK(g->x, "k loop: step %d", step);
            walk->emit_step(g, walk->sums, step);
        }
        DNL_MARK(g->x, "k loop: on to the next pass");
        dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_A, unroll * walk->a_step);
        dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_B,
                   unroll * (g->packing ? dnl_b_source_step(desc) : walk->b_step));
        if (g->packing)
            dnl_x86_ri(g->x, DNL_X_ADD_I, DNL_B_COPY, unroll * walk->b_step);
        dnl_emit_loop_end(g, loop);
    }
    for (int step = 0; step < walk->steps - passes * unroll; step++) {
        if (!passes && step % unroll == 0 && desc->prefetch_rate > 0)
            dnl_emit_prefetch(g, (double)dnl_min(unroll, walk->steps - step) * step_bytes);
        DNL_MARK(g->x, "step %d along k", (int)(passes * unroll) + step);
        walk->emit_step(g, walk->sums, step);
    }
    return passes * unroll;
}

/* Points DNL_A and DNL_B at the start of the tile's rows and columns. */
DNL_COLD static void dnl_emit_operand_starts(dnl_generator *g)
{
    const dnl_kernel_desc *desc = g->desc;
    dnl_emit_corner(g, DNL_A, DNL_SLOT_A, desc->layout[DNL_SLOT_A].row, 0);
    dnl_emit_corner(g, g->packing ? DNL_B_COPY : DNL_B, DNL_SLOT_B, 0, desc->b_panel / desc->nr);
    if (g->packing) {
        dnl_x86_rm(g->x, DNL_X_MOV, DNL_B, DNL_ARGUMENT(b_source));
        dnl_emit_offset(g, DNL_B, DNL_COL, dnl_type_size(desc->format.b));
    }
}

#endif
