/* Pack: copies a block of one factor of a product into the type and layout that a kernel wants.
 *
 * A factor has lines (A's rows, or B's columns) that run along k. There are two layouts:
 *
 *     lines, k adjacent          panels of `width` lines, here with groups of 2
 *     | 0a 0b 0c 0d ... |        | 0a 0b  1a 1b  2a 2b |  | 3a 3b  4a 4b  5a 5b |
 *     | 1a 1b 1c 1d ... |        | 0c 0d  1c 1d  2c 2d |  | 3c 3d  4c 4d  5c 5d |
 *
 * Either is a map kernel, which transposes if the source runs the other way. Both pad
 * with zeros. */
#ifndef DNL_OPS_PACK_H
#define DNL_OPS_PACK_H

#include "../kernel/kernel.h"
#include "../lanes/convert.h"

enum { DNL_MAX_GROUP = 4, DNL_JOINED_LINES = 16 };

/* Where a factor's elements are. */
typedef struct dnl_view {
    dnl_type type;
    int group;
    int64_t line; /* bytes from one line to the next, within a panel */
    int64_t k;    /* bytes from one group to the next */
    int64_t leap; /* bytes for each line, in a move over whole panels */
} dnl_view;

static inline dnl_view dnl_view_of(dnl_type type, int64_t line, int64_t k)
{
    dnl_view view = {type, 1, line, k, line};
    return view;
}

/* A user's factor, as a kernel that takes groups along k reads it in place. */
static inline dnl_view dnl_view_in_groups(dnl_view view, int group)
{
    view.group = group;
    view.k *= group;
    return view;
}

/* k / group, without a division: a group is 1, 2 or 4. */
static inline int64_t dnl_whole_groups(int64_t k, int group)
{
    return k >> group / 2;
}

static inline int64_t dnl_view_offset(const dnl_view *view, int64_t line, int64_t k)
{
    return line * view->leap + dnl_whole_groups(k, view->group) * view->k;
}

typedef struct dnl_packer {
    dnl_view from, to;
    int width;        /* of a panel, or 0 for lines */
    int64_t lines, k; /* in the whole factor */
    int granule;      /* a block is padded along k to a multiple of this */
    int64_t block_k;  /* a block has this much of k, or what is left at the end */
    bool any_k;       /* panels only: it may have any amount less */
    bool by_groups;   /* lines only: a lane moves a whole group, not one element */
    /* Lines only, of whole groups and in one block: they are short and have no gaps, here or in the
     * source, so a row of a kernel takes DNL_JOINED_LINES of them. The last kernel takes one. */
    bool joined;
    /* [is the last block of lines, or the last panel][the size of a group cut short] */
    dnl_kernel kernels[2][DNL_MAX_GROUP];
} dnl_packer;

/* Whether a word of several elements can be converted all at once. */
static inline bool dnl_moves_as_bits(dnl_type from, dnl_type to)
{
    return from == to || (dnl_is_int8(from) && dnl_is_int8(to));
}

/* Fills in `to`, for a packer that has everything before it. */
DNL_COLD static void dnl_lay_out_pack(dnl_packer *p, dnl_type type, int group, int lanes)
{
    int64_t group_bytes = (int64_t)group * dnl_type_size(type);
    int64_t groups = dnl_round_up(p->block_k, p->granule) / group;
    dnl_view to = {type, group, group_bytes, group_bytes, groups * group_bytes};
    if (p->width) {
        to.k = dnl_round_up(p->width, lanes) * group_bytes;
        to.leap = dnl_div_up(groups * to.k, p->width);
    } else if (p->joined) {
        to.line = to.leap = groups * group_bytes;
    } else {
        /* An odd number of cache lines puts neighbours in different sets. Long lines are streamed
         * once, and do better on whole pages. */
        int64_t bytes = dnl_round_up(groups * group, lanes) * dnl_type_size(type);
        to.line = to.leap =
            bytes > 8192 ? dnl_round_up(bytes, DNL_CACHE_LINE) : dnl_odd_lines(bytes);
    }
    p->to = to;
    p->by_groups = !p->width && group > 1 && group_bytes == 4 &&
                   dnl_moves_as_bits(p->from.type, type) && p->from.k == dnl_type_size(type);
}

static inline int64_t dnl_packed_bytes(const dnl_packer *p, int64_t lines)
{
    return dnl_round_up(dnl_round_up(lines, dnl_max(p->width, 1)) * p->to.leap, DNL_CACHE_LINE);
}

/* The kernels pad k to a whole group, or to a whole vector. A matrix unit wants more. */
static void dnl_pad_to_granule(const dnl_packer *p, char *to, int64_t lines, int64_t k)
{
    int64_t used = dnl_div_up(k, p->to.group) * p->to.k;
    int64_t padded = dnl_round_up(k, p->granule) / p->to.group * p->to.k;
    for (int64_t line = 0; line < lines && padded > used; line += dnl_max(p->width, 1))
        memset(to + line * p->to.leap + used, 0, (size_t)(padded - used));
}

static void dnl_pack_joined(const dnl_packer *p, const char *from, char *to, int64_t lines)
{
    for (int64_t last = 0, done = 0; done < lines; last++) {
        dnl_call call;
        call.slot[DNL_SLOT_A] = (char *)from + done * p->from.line;
        call.slot[DNL_SLOT_DST] = to + done * p->to.line;
        call.rows = last ? lines - done : lines / DNL_JOINED_LINES;
        if (call.rows)
            dnl_call_kernel(&p->kernels[last][0], &call);
        done += last ? call.rows : call.rows * DNL_JOINED_LINES;
    }
}

static inline void dnl_pack(const dnl_packer *p, const char *from, char *to, int64_t lines,
                            int64_t k)
{
    if (p->joined) {
        dnl_pack_joined(p, from, to, lines);
        return;
    }
    if (p->granule > p->to.group)
        dnl_pad_to_granule(p, to, lines, k);
    int64_t groups = dnl_whole_groups(k, p->to.group);
    int64_t rest = p->width || p->by_groups ? k & (p->to.group - 1) : 0;
    for (int64_t line = 0; line < lines; line += p->width ? p->width : lines) {
        const dnl_kernel *kernels = p->kernels[p->width ? lines - line < p->width : k < p->block_k];
        dnl_call call;
        call.slot[DNL_SLOT_A] = (char *)from + line * p->from.line;
        call.slot[DNL_SLOT_DST] = to + line * p->to.leap;
        call.rows = p->width ? groups : lines;
        if (k > rest)
            dnl_call_kernel(&kernels[0], &call);
        if (rest) {
            call.slot[DNL_SLOT_A] += (k - rest) * p->from.k;
            call.slot[DNL_SLOT_DST] += groups * p->to.k;
            call.rows = p->width ? 1 : lines;
            dnl_call_kernel(&kernels[rest], &call);
        }
    }
}

/* ---- Building the kernels -------------------------------------------------------------------- */

/* A type of the given size that loads without a sign. */
static dnl_type dnl_bits_type(int size)
{
    return size == 1 ? DNL_U8 : size == 2 ? DNL_BF16 : DNL_S32;
}

/* Between s8 and u8 this adds or subtracts 128, which the product must take out again. */
static dnl_value dnl_lane_repack(dnl_program *p, dnl_type from, dnl_type to, dnl_value x)
{
    if (from == to || to == DNL_S16)
        return x;
    if (dnl_is_int8(to))
        return dnl_lane_with_bits(p, DNL_LANE_XOR, x, 0x80);
    return dnl_lane_narrow(p, to, dnl_lane_widen(p, from, x));
}

static inline int dnl_shift_between(dnl_type from, dnl_type to)
{
    return !dnl_is_int8(to) || from == to ? 0 : to == DNL_U8 ? 128 : -128;
}

/* Converts `count` neighbours along k and stores them as one group. They come as one word from a
 * transposition or by groups, and are otherwise loaded one by one. */
DNL_COLD static void dnl_write_pack_program(dnl_program *p, const dnl_packer *packer,
                                            bool transposes, int group, int count)
{
    dnl_type from = packer->from.type, to = packer->to.type;
    int size = dnl_type_size(to);
    dnl_value word = transposes ? dnl_lane_input(p) : DNL_NO_VALUE, joined = word;
    if (!transposes && packer->by_groups && count == group)
        joined = dnl_lane_load(p, dnl_place_of(DNL_SLOT_A, DNL_S32));
    if (joined != DNL_NO_VALUE && dnl_moves_as_bits(from, to)) {
        count = 0;
        joined = from == to ? joined : dnl_lane_with_bits(p, DNL_LANE_XOR, joined, 0x80808080);
    }
    for (int i = 0; i < count; i++) {
        dnl_type loaded = dnl_is_int8(to) ? DNL_U8 : from;
        dnl_place place = {DNL_SLOT_A, loaded, i * packer->from.k};
        dnl_value x = !transposes ? dnl_lane_load(p, place)
                      : group > 1 ? dnl_lane_field(p, word, loaded, i)
                                  : word;
        x = dnl_lane_repack(p, from, to, x);
        if (group > 1 && to == DNL_S16 && i == 0)
            x = dnl_lane_with_bits(p, DNL_LANE_AND, x, 0xFFFF);
        joined = i > 0 ? dnl_lane_join(p, joined, x, to, i) : x;
    }
    dnl_lane_store(p, dnl_place_of(DNL_SLOT_DST, dnl_bits_type(group * size)), joined);
}

/* `desc` has the kernel's size and layouts. */
DNL_COLD static void dnl_build_pack_kernel(dnl_backend *backend, const dnl_packer *p,
                                           dnl_kernel_desc *desc, int group, int count,
                                           dnl_kernel *kernel)
{
    const dnl_layout *from = &desc->layout[DNL_SLOT_A];
    int size = dnl_type_size(p->from.type), word = group * size;
    bool transposes =
        from->row == word && from->col != size && word <= 4 && count == group && !p->by_groups;
    dnl_step steps[128];
    dnl_program program = dnl_program_in(steps, DNL_COUNT(steps));
    dnl_write_pack_program(&program, p, transposes, group, count);
    desc->method = transposes ? DNL_METHOD_TRANSPOSE : DNL_METHOD_MAP;
    desc->format.a = group > 1 ? dnl_bits_type(word) : p->from.type;
    desc->program = &program;
    if (desc->rows > 0 && desc->cols > 0)
        backend->build(backend, desc, kernel);
    desc->program = NULL;
}

DNL_COLD static void dnl_build_line_packer(dnl_backend *backend, dnl_packer *p,
                                           dnl_kernel_desc *desc)
{
    int group = p->by_groups ? p->to.group : 1;
    dnl_layout from = {p->from.line, p->from.k * group, false};
    dnl_layout to = {p->to.line, (int64_t)dnl_type_size(p->to.type) * group, true};
    desc->rows = p->lines;
    desc->layout[DNL_SLOT_A] = from;
    desc->layout[DNL_SLOT_DST] = to;
    for (int last = 0; last < 2; last++) {
        int64_t k = last ? p->k % p->block_k : p->block_k;
        if (p->joined) {
            int64_t lines = last ? 1 : DNL_JOINED_LINES;
            k = p->k * lines;
            desc->rows = last ? DNL_JOINED_LINES - 1 : p->lines / lines;
            desc->layout[DNL_SLOT_A].row = from.row * lines;
            desc->layout[DNL_SLOT_DST].row = to.row * lines;
        }
        int rest = (int)(k % group);
        desc->cols = k / group;
        desc->layout[DNL_SLOT_DST].padded = !p->joined;
        dnl_build_pack_kernel(backend, p, desc, group, group, &p->kernels[last][0]);
        desc->cols = rest > 0;
        desc->layout[DNL_SLOT_DST].padded = false;
        dnl_build_pack_kernel(backend, p, desc, group, rest, &p->kernels[last][rest]);
    }
}

DNL_COLD static void dnl_build_panel_packer(dnl_backend *backend, dnl_packer *p,
                                            dnl_kernel_desc *desc)
{
    int group = p->to.group;
    dnl_layout from = {p->from.k * group, p->from.line, false}, to = {p->to.k, p->to.line, true};
    desc->layout[DNL_SLOT_A] = from;
    desc->layout[DNL_SLOT_DST] = to;
    for (int last = 0; last < 2; last++) {
        desc->cols = last ? p->lines % p->width : p->lines >= p->width ? p->width : 0;
        for (int rest = 0; rest < group; rest++) {
            bool exact = rest || (!p->any_k && p->k % p->block_k == 0);
            desc->rows = rest ? 1 : p->block_k / group;
            desc->row_counts = exact ? DNL_ROWS_EXACT : DNL_ROWS_ANY;
            if (rest == 0 || p->any_k || rest == p->k % group)
                dnl_build_pack_kernel(backend, p, desc, group, rest ? rest : group,
                                      &p->kernels[last][rest]);
        }
    }
}

DNL_COLD static void dnl_build_packer(dnl_backend *backend, dnl_packer *p)
{
    dnl_kernel_desc desc;
    DNL_CLEAR(desc);
    (p->width ? dnl_build_panel_packer : dnl_build_line_packer)(backend, p, &desc);
}

#endif
