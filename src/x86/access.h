/* Moves one vector between memory and 32-bit lanes: for any element size, any stride, and tails
 * that touch nothing past their last element. */
#ifndef DNL_X86_ACCESS_H
#define DNL_X86_ACCESS_H

#include "generator.h"

/* `count` elements of `size` bytes, `stride` bytes apart. */
typedef struct dnl_span {
    dnl_rm at;
    int size, count;
    int64_t stride;
} dnl_span;

static inline dnl_span dnl_span_of(const dnl_generator *g, dnl_rm at, const dnl_layout *layout,
                                   int size, int count)
{
    /* One repeated element may fill the tail's lanes, unless they are to be stored as padding. */
    bool repeats = layout->col == 0 && !g->desc->layout[DNL_SLOT_DST].padded &&
                   layout != &g->desc->layout[DNL_SLOT_DST];
    dnl_span span = {at, size, layout->padded || repeats ? g->lanes : count, layout->col};
    return span;
}

/* Whether an instruction can take the span as its memory operand. */
static inline bool dnl_is_whole_vector(const dnl_generator *g, dnl_span span)
{
    return span.size == 4 && span.stride == 4 && span.count == g->lanes;
}

/* A tile has at most two kinds of tail, whose masks are set up before it starts. */
static int dnl_tail_mask(const dnl_generator *g, int count)
{
    return count == g->desc->cols % g->lanes ? DNL_MASK_COLS : DNL_MASK_K;
}

DNL_COLD static void dnl_emit_mask(dnl_generator *g, int mask, uint64_t bits)
{
    if (bits && dnl_is_avx512(g))
        dnl_x86_vm(g->x, DNL_KMOVQ, mask, dnl_sized(dnl_x86_constant(g->x, &bits, 8), 16));
}

/* For what is left of `count` elements after whole vectors, with `group` of them to a lane. */
DNL_COLD static void dnl_emit_group_mask(dnl_generator *g, int mask, int64_t count, int group)
{
    dnl_emit_mask(g, mask, ((uint64_t)1 << count % ((int64_t)g->lanes * group)) - 1);
}

static void dnl_emit_tail_mask(dnl_generator *g, int mask, int64_t count)
{
    dnl_emit_group_mask(g, mask, count, 1);
}

/* The span as an AVX-512 operand, for lanes of `lane` bytes. It gets the narrowest vector that will
 * do, since even masked lanes pay for crossing a cache line. */
DNL_COLD static dnl_rm dnl_narrowest(const dnl_generator *g, dnl_span span, int lane, bool zeroing)
{
    int bytes = span.count * lane, width = bytes <= 16 ? 16 : bytes <= 32 ? 32 : 64;
    int mask = bytes == width ? 0 : dnl_tail_mask(g, span.count);
    return dnl_sized(dnl_masked(span.at, mask, zeroing), width);
}

/* Whether the span is moved by one plain instruction of at most 16 bytes. */
static inline bool dnl_is_one_piece(dnl_span span)
{
    int bytes = span.count * span.size;
    return span.stride == span.size && bytes <= 16 && (bytes & (bytes - 1)) == 0;
}

/* The instruction that widens elements of a type to their lanes. */
static dnl_vector_op dnl_extension(dnl_type type)
{
    if (dnl_type_size(type) == 4)
        return DNL_VMOVUPS;
    if (dnl_type_size(type) == 2)
        return type == DNL_S16 ? DNL_VPMOVSXWD : DNL_VPMOVZXWD;
    return type == DNL_S8 ? DNL_VPMOVSXBD : DNL_VPMOVZXBD;
}

/* Moves the span's bytes `first` to `end`, within one 16-byte part of a vector, in as few pieces as
 * their stride allows. `reg` holds that part. */
DNL_COLD static void dnl_emit_pieces(dnl_generator *g, bool store, int reg, dnl_span span,
                                     int first, int end)
{
    static const dnl_vector_op inserts[] = {DNL_VPINSRB, DNL_VPINSRW, DNL_VPINSRD, DNL_VPINSRQ};
    static const dnl_vector_op extracts[] = {DNL_VPEXTRB_TO, DNL_VPEXTRW_TO, DNL_VPEXTRD_TO,
                                             DNL_VPEXTRQ_TO};
    for (int byte = first; byte < end;) {
        int room = span.stride == span.size ? end - byte : span.size;
        int log = (room >= 2) + (room >= 4) + (room >= 8) + (room >= 16);
        dnl_rm at = dnl_sized(dnl_moved(span.at, byte / span.size * span.stride), 16);
        if (log == 4)
            dnl_x86_vm(g->x, store ? DNL_VMOVUPS_TO : DNL_VMOVUPS, reg, at);
        else if (store)
            dnl_x86_mvi(g->x, extracts[log], at, reg, (byte - first) >> log);
        else
            dnl_x86_vvmi(g->x, inserts[log], reg, reg, at, (byte - first) >> log);
        byte += 1 << log;
    }
}

/* Gathers the span into the low bytes of `to`, and zeroes the rest. */
DNL_COLD static void dnl_emit_gather(dnl_generator *g, int to, dnl_span span)
{
    int bytes = span.count * span.size;
    for (int first = 0; first < bytes; first += 16) {
        int part = first ? dnl_take(g) : to;
        dnl_emit_zero(g, part);
        dnl_emit_pieces(g, false, part, span, first, (int)dnl_min(first + 16, bytes));
        if (first) {
            dnl_x86_vvmi(g->x, DNL_VINSERTF128, to, to, dnl_reg(part), first / 16);
            dnl_give(g, part);
        }
    }
}

DNL_COLD static void dnl_emit_scatter(dnl_generator *g, dnl_span span, int from)
{
    int bytes = span.count * span.size;
    for (int first = 0; first < bytes; first += 16) {
        int part = first ? dnl_take(g) : from;
        if (first)
            dnl_x86_mvi(g->x, DNL_VEXTRACTF128_TO, dnl_reg(part), from, first / 16);
        dnl_emit_pieces(g, true, part, span, first, (int)dnl_min(first + 16, bytes));
        if (first)
            dnl_give(g, part);
    }
}

enum { DNL_WIDEST_COMB = 24 }; /* bytes between teeth */

/* Words that are only a few apart take that many masked moves, each like a comb whose teeth are one
 * lane further on. A permutation relates their lanes to the elements. With a stride of three words:
 *
 *     move 0     0 . . 1 . . 2 . . 3 . . 4 . . 5
 *     move 1     . 6 . . 7 . . 8 . . 9 . . A . .
 *     move 2     . . B . . C . . D . . E . . F .
 */
static inline bool dnl_suits_combs(const dnl_generator *g, dnl_span span)
{
    return dnl_is_avx512(g) && span.size == 4 && span.stride % 4 == 0 && span.stride > 4 &&
           span.stride <= DNL_WIDEST_COMB && span.count > 4;
}

DNL_COLD static void dnl_emit_combs(dnl_generator *g, bool store, int reg, dnl_span span)
{
    int combs = (int)span.stride / 4, order = dnl_take(g);
    uint32_t lanes[2][16]; /* each element's lane, and each lane's element */
    for (int comb = 0, element = 0; comb < combs; comb++) {
        for (int lane = comb; lane < g->lanes; lane += combs, element++) {
            lanes[0][element] = (uint32_t)lane;
            lanes[1][lane] = (uint32_t)element;
        }
    }
    dnl_x86_vm(g->x, DNL_VMOVUPS, order, dnl_x86_constant(g->x, lanes[store], sizeof lanes[0]));
    if (store)
        dnl_x86_vvv(g->x, DNL_VPERMPS, order, order, reg);

    for (int comb = 0; comb < combs && (int)lanes[1][comb] < span.count; comb++) {
        uint32_t teeth = 0;
        for (int lane = comb; lane < g->lanes; lane += combs)
            teeth |= (uint32_t)((int)lanes[1][lane] < span.count) << lane;
        dnl_emit_mask(g, DNL_MASK_COMB, teeth);
        dnl_rm at = dnl_moved(span.at, lanes[1][comb] * span.stride - 4 * (int64_t)comb);
        dnl_x86_vm(g->x, store ? DNL_VMOVUPS_TO : DNL_VMOVUPS, store ? order : reg,
                   dnl_masked(at, DNL_MASK_COMB, !store && comb == 0));
    }
    if (!store)
        dnl_x86_vvv(g->x, DNL_VPERMPS, reg, order, reg);
    dnl_give(g, order);
}

/* Loads less than a vector into the low bytes of `to`, and zeroes the rest. */
DNL_COLD static void dnl_emit_load_bytes(dnl_generator *g, int to, dnl_span span)
{
    static const dnl_vector_op moves[] = {DNL_VMOVDQU8, DNL_VMOVDQU16, DNL_VMOVUPS};
    dnl_x86 *x = g->x;
    bool adjacent = span.stride == span.size;
    if (adjacent && dnl_is_avx512(g)) {
        dnl_x86_vm(x, moves[span.size / 2], to, dnl_narrowest(g, span, span.size, true));
    } else if (adjacent && span.size == 4 && !dnl_is_one_piece(span)) {
        uint32_t mask[8] = {0};
        memset(mask, 0xFF, 4 * (size_t)span.count);
        dnl_x86_vm(x, DNL_VMOVUPS, to, dnl_x86_constant(x, mask, sizeof mask));
        dnl_x86_vvm(x, DNL_VMASKMOVPS, to, to, span.at);
    } else if (dnl_suits_combs(g, span)) {
        dnl_emit_combs(g, false, to, span);
    } else {
        dnl_emit_gather(g, to, span);
    }
}

/* Loads a span, and widens it with `extend`. Lanes past its end are zero. */
DNL_COLD static void dnl_emit_load(dnl_generator *g, int to, dnl_span span, dnl_vector_op extend)
{
    static const dnl_vector_op repeats[] = {DNL_VPBROADCASTB, DNL_VPBROADCASTW, DNL_VBROADCASTSS};
    dnl_x86 *x = g->x;
    if (span.stride == span.size && span.count == g->lanes) {
        dnl_x86_vm(x, extend, to, span.at);
        return;
    }
    if (span.stride == 0 && span.count == g->lanes)
        dnl_x86_vm(x, repeats[span.size / 2], to, span.at);
    else
        dnl_emit_load_bytes(g, to, span);
    if (span.size < 4)
        dnl_x86_vm(x, extend, to, dnl_reg(to));
}

/* Keeps the low one or two bytes of each lane, side by side. */
DNL_COLD static void dnl_emit_truncate(dnl_generator *g, int to, int from, int size)
{
    if (dnl_is_avx512(g)) {
        dnl_x86_mv(g->x, size == 2 ? DNL_VPMOVDW_TO : DNL_VPMOVDB_TO, dnl_reg(to), from);
        return;
    }
    /* AVX2 shuffles bytes only within each half: words go to the low quarters, which then meet. */
    uint8_t order[32];
    for (int i = 0; i < 32; i++)
        order[i] = (uint8_t)(i % 8 / 2 * 4 + i % 2);
    dnl_x86_vvm(g->x, DNL_VPSHUFB, to, from, dnl_x86_constant(g->x, order, sizeof order));
    dnl_x86_vmi(g->x, DNL_VPERMQ, to, dnl_reg(to), 0x08);
    if (size == 1) {
        for (int i = 0; i < 32; i++)
            order[i] = (uint8_t)(i % 8 * 2);
        dnl_x86_vvm(g->x, DNL_VPSHUFB, to, to, dnl_x86_constant(g->x, order, sizeof order));
    }
}

/* AVX2's masked store is left unused: on AMD's cores it is slower than the pieces. */
DNL_COLD static void dnl_emit_store(dnl_generator *g, dnl_span span, int from)
{
    static const dnl_vector_op stores[] = {DNL_VPMOVDB_TO, DNL_VPMOVDW_TO, DNL_VMOVUPS_TO};
    bool masks =
        span.stride == span.size && dnl_is_avx512(g) && !(span.size == 4 && dnl_is_one_piece(span));
    if (dnl_is_whole_vector(g, span) || masks) {
        dnl_x86_mv(g->x, stores[span.size / 2], dnl_narrowest(g, span, 4, false), from);
    } else if (dnl_suits_combs(g, span)) {
        dnl_emit_combs(g, true, from, span);
    } else if (span.size == 4) {
        dnl_emit_scatter(g, span, from);
    } else {
        int narrow = dnl_take(g);
        dnl_emit_truncate(g, narrow, from, span.size);
        dnl_emit_scatter(g, span, narrow);
        dnl_give(g, narrow);
    }
}

/* The conversion flushes subnormals. With a 1 in its exponent, a subnormal is a normal number that
 * rounds at the same bit, and the 1 can be taken out again afterwards. */
static void dnl_emit_exact_rounding(dnl_generator *g, int to, int from)
{
    const uint32_t exponent = DNL_F32_INFINITY, one = 1 << 23;
    uint16_t ones[16];
    for (int i = 0; i < DNL_COUNT(ones); i++)
        ones[i] = 1 << 7;
    dnl_x86 *x = g->x;
    dnl_x86_vvm(x, DNL_VPTESTNMD, DNL_MASK_SELECT, from,
                dnl_broadcast(dnl_x86_constant(x, &exponent, 4)));
    dnl_x86_vm(x, DNL_VMOVUPS, to, dnl_reg(from));
    dnl_x86_vvm(x, DNL_VPADDD, to, to,
                dnl_masked(dnl_broadcast(dnl_x86_constant(x, &one, 4)), DNL_MASK_SELECT, false));
    dnl_x86_vvv(x, DNL_VCVTNE2PS2BF16, to, to, to);
    dnl_rm words = dnl_sized(dnl_x86_constant(x, ones, sizeof ones), sizeof ones);
    dnl_x86_vvm(x, DNL_VPSUBW, to, to, dnl_masked(words, DNL_MASK_SELECT, false));
}

/* Stores 16-bit elements that lie side by side in the register. */
DNL_COLD static void dnl_emit_packed_store(dnl_generator *g, dnl_span span, int from)
{
    if (span.stride == span.size && dnl_is_avx512(g))
        dnl_x86_mv(g->x, DNL_VMOVDQU16_TO, dnl_narrowest(g, span, span.size, false), from);
    else
        dnl_emit_scatter(g, span, from);
}

/* Only a product may treat subnormals as zero. */
static inline bool dnl_rounds_exactly(const dnl_generator *g)
{
    return g->desc->method == DNL_METHOD_MAP || g->desc->method == DNL_METHOD_TRANSPOSE;
}

/* Stores floats as DNL_ROUNDED_BF16. */
DNL_COLD static void dnl_emit_rounding_store(dnl_generator *g, dnl_span span, int from)
{
    int narrow = dnl_take(g);
    if (dnl_rounds_exactly(g))
        dnl_emit_exact_rounding(g, narrow, from);
    else
        dnl_x86_vvv(g->x, DNL_VCVTNE2PS2BF16, narrow, from, from);
    dnl_emit_packed_store(g, span, narrow);
    dnl_give(g, narrow);
}

#endif
