/* The families of random cases. A white-box program can run them again after forcing or hiding CPU
 * features: check_families("no_vnni", DNL_ISA_AVX512, 25) runs a quarter of each. */
#ifndef TESTS_SUPPORT_FAMILIES_H
#define TESTS_SUPPORT_FAMILIES_H

#include "generate.h"

/* ---- Types ----------------------------------------------------------------------------------- */

/* The table in the public header. */
static const struct {
    dnl_type src, weights;
} type_pairs[] = {
    {DNL_F32, DNL_F32},         {DNL_F32, DNL_BF16},        {DNL_F32, DNL_F16},
    {DNL_F32, DNL_F8_E4M3},     {DNL_F32, DNL_F8_E5M2},     {DNL_F32, DNL_S8},
    {DNL_F32, DNL_U8},          {DNL_BF16, DNL_BF16},       {DNL_BF16, DNL_F16},
    {DNL_BF16, DNL_F8_E4M3},    {DNL_BF16, DNL_F8_E5M2},    {DNL_BF16, DNL_S8},
    {DNL_BF16, DNL_U8},         {DNL_F16, DNL_F16},         {DNL_F8_E4M3, DNL_F8_E4M3},
    {DNL_F8_E4M3, DNL_F8_E5M2}, {DNL_F8_E5M2, DNL_F8_E4M3}, {DNL_F8_E5M2, DNL_F8_E5M2},
    {DNL_S8, DNL_S8},           {DNL_S8, DNL_U8},           {DNL_U8, DNL_S8},
    {DNL_U8, DNL_U8},
};

/* Each chooses the types of case `number`. Those that use it go through all their combinations. */
static inline void f32_types(recipe *r, int number)
{
    (void)number;
    r->src = r->weights = r->dst = DNL_F32;
}

static inline void any_types(recipe *r, int number)
{
    r->src = type_pairs[number % COUNT(type_pairs)].src;
    r->weights = type_pairs[number % COUNT(type_pairs)].weights;
    r->dst = all_types[number / COUNT(type_pairs) % COUNT(all_types)];
    r->quantized = r->kind != BRGEMM && one_in(2);
}

static inline void int8_types(recipe *r, int number)
{
    r->src = number & 1 ? DNL_S8 : DNL_U8;
    r->weights = number & 2 ? DNL_S8 : DNL_U8;
    r->dst = one_in(3) ? DNL_S32 : RANDOM_OF(all_types);
    r->quantized = r->kind != BRGEMM && !one_in(4);
}

/* Those that a matrix unit takes, and f32. */
static inline void common_types(recipe *r, int number)
{
    static const dnl_type types[] = {DNL_F32, DNL_BF16, DNL_F32, DNL_S8, DNL_F16};
    r->src = r->weights = types[number % COUNT(types)];
    r->dst = one_in(2) ? DNL_F32 : r->src;
    if (r->src == DNL_S8)
        int8_types(r, number);
    if (one_in(8))
        any_types(r, random_int(0, 999));
}

/* A layer of one type, any of whose tensors may be f32 instead where the pass writes it. */
static inline void gradient_types(recipe *r, int number)
{
    r->src = r->weights = r->dst = float_types[number % COUNT(float_types)];
    if (one_in(2))
        *(r->pass == DNL_BACKWARD_DATA ? &r->src : &r->weights) = DNL_F32;
    if (one_in(3))
        r->dst = DNL_F32;
}

/* Mostly f32, as training is. */
static inline void training_types(recipe *r, int number)
{
    gradient_types(r, number % 4 == 3 ? number / 4 % 2 + 1 : 0);
}

static inline void map_types(recipe *r, int number)
{
    r->src = all_types[number % COUNT(all_types)];
    r->dst = all_types[number / COUNT(all_types) % COUNT(all_types)];
    r->quantized = one_in(2);
}

/* ---- Sizes ----------------------------------------------------------------------------------- */

static inline int near_multiple(int64_t unit, int most)
{
    int size = (int)unit * random_int(1, most) + random_int(-1, 1);
    return size > 1 ? size : 1;
}

/* What the library would do with the recipe's sizes, as a plain matmul. */
static inline dnl_info probe(const recipe *r)
{
    bool forward = r->pass == DNL_FORWARD;
    dnl_matmul_desc desc = {.src = DNL_TENSOR(forward ? r->src : DNL_F32, r->m, r->k),
                            .weights = DNL_TENSOR(forward ? r->weights : DNL_F32, r->k, r->n),
                            .options = {.max_isa = r->isa, .caller_scratch = true}};
    dnl_op *op = dnl_matmul(&desc, NULL);
    dnl_info info = {.mr = 1, .nr = 1, .mc = 1, .nc = 1, .kc = 1};
    if (op)
        info = dnl_inspect(op);
    dnl_destroy(op);
    return info;
}

/* Below, at and above the register tiles, and the groups and unrollings of k. */
static inline void tile_sizes(recipe *r)
{
    r->m = one_in(4) ? random_int(1, 4) : one_in(4) ? near_multiple(16, 3) : random_int(1, 17);
    r->n = one_in(5) ? random_int(1, 7) : near_multiple(8, one_in(3) ? 16 : 6);
    r->k = one_in(2) ? random_int(1, 18) : near_multiple(16, one_in(4) ? 12 : 4);
    if (r->kind != MAP && one_in(3)) {
        dnl_info info = probe(r);
        r->m = near_multiple(info.mr, 3);
        r->n = near_multiple(info.nr, 2);
    }
    if (one_in(40))
        *(one_in(3) ? &r->m : one_in(2) ? &r->n : &r->k) = 0;
}

/* Many rows and few columns, so that the rows go in the lanes and are transposed on the way in or
 * out. A weights' gradient has the layer's outputs as its rows. */
static inline void narrow_sizes(recipe *r)
{
    int many = one_in(2) ? near_multiple(16, 12) : random_int(17, 200);
    int few = one_in(4) ? random_int(9, 35) : random_int(1, 8);
    int depth = one_in(2) ? random_int(1, 9) : random_int(10, 70);
    bool of_weights = r->pass == DNL_BACKWARD_WEIGHTS;
    r->m = of_weights ? depth : many;
    r->n = of_weights ? many : few;
    r->k = of_weights ? few : depth;
}

/* Around the cache blocks. Each shape stretches the sizes that one kind of blocking cuts. */
static inline void block_sizes(recipe *r)
{
    static const struct {
        int m, n, k;
    } shapes[] = {{1200, 40, 90}, {40, 1600, 150}, {50, 70, 2400}, {260, 260, 260}, {70, 520, 700},
                  {520, 70, 700}, {6, 20, 16000},  {24, 24, 8000}, {2, 600, 600},   {600, 2, 600}};
    int shape = random_int(0, COUNT(shapes) - 1);
    r->m = random_int(shapes[shape].m / 2, shapes[shape].m);
    r->n = random_int(shapes[shape].n / 2, shapes[shape].n);
    r->k = random_int(shapes[shape].k / 2, shapes[shape].k);
    r->large = true;

    dnl_info info = probe(r);
    if (info.mc > 0 && info.mc < r->m && !one_in(4))
        r->m = near_multiple(info.mc, (int)(r->m / info.mc));
    if (info.nc > 0 && info.nc < r->n && !one_in(4))
        r->n = near_multiple(info.nc, (int)(r->n / info.nc));
    if (info.kc > 0 && info.kc < r->k && !one_in(4))
        r->k = near_multiple(info.kc, (int)(r->k / info.kc));

    /* A backward pass reduces over another of the layer's sizes. */
    int *reduced = r->pass == DNL_FORWARD ? &r->k : r->pass == DNL_BACKWARD_DATA ? &r->n : &r->m;
    int depth = r->k;
    r->k = *reduced;
    *reduced = depth;
}

static inline void large_map_sizes(recipe *r)
{
    r->m = one_in(4) ? random_int(1, 3) : near_multiple(64, 5);
    r->n = near_multiple(64, 1000 / (r->m + 2));
    r->large = true;
}

/* ---- Families -------------------------------------------------------------------------------- */

/* What an op's plan can show. */
enum {
    BY_BROADCAST = 1 << 0, /* or by tiles */
    BY_DOT = 1 << 1,
    BY_MAP = 1 << 2,
    BY_TRANSPOSE = 1 << 3,
    M_BLOCKS = 1 << 4,
    N_BLOCKS = 1 << 5,
    K_BLOCKS = 1 << 6,
    SPLITS = 1 << 7,
    TASKS = 1 << 8,
    WINOGRAD_CONSTANT = 1 << 9, /* by the kind of weights */
    WINOGRAD_LIVE = 1 << 10,
    BY_WINOGRAD = WINOGRAD_CONSTANT | WINOGRAD_LIVE,
    BY_SCATTER = 1 << 11,
    TRIMMED = 1 << 12,
    IN_PARTS = 1 << 13,
    EVERY_BLOCKING = M_BLOCKS | N_BLOCKS | K_BLOCKS | SPLITS | TASKS
};

typedef struct family {
    const char *name;
    op_kind kind;
    dnl_pass pass;
    void (*types)(recipe *r, int number);
    void (*sizes)(recipe *r);
    int cases;
    unsigned reaches; /* what the cases must show between them, or they have lost their aim */
} family;

/* clang-format off */
static const family families[] = {
    {"matmul",           MATMUL,        DNL_FORWARD,          f32_types,      tile_sizes,      500, BY_BROADCAST | BY_DOT},
    {"matmul_types",     MATMUL,        DNL_FORWARD,          any_types,      tile_sizes,      528, BY_BROADCAST | BY_DOT},
    {"matmul_int8",      MATMUL,        DNL_FORWARD,          int8_types,     tile_sizes,      250, BY_BROADCAST},
    {"matmul_blocks",    MATMUL,        DNL_FORWARD,          common_types,   block_sizes,      80, BY_DOT | EVERY_BLOCKING},
    {"matmul_narrow",    MATMUL,        DNL_FORWARD,          common_types,   narrow_sizes,    300, BY_BROADCAST},
    {"forward",          INNER_PRODUCT, DNL_FORWARD,          f32_types,      tile_sizes,      150, BY_BROADCAST | BY_DOT},
    {"forward_types",    INNER_PRODUCT, DNL_FORWARD,          any_types,      tile_sizes,      176, BY_BROADCAST},
    {"forward_blocks",   INNER_PRODUCT, DNL_FORWARD,          common_types,   block_sizes,      20, TASKS},
    {"data",             INNER_PRODUCT, DNL_BACKWARD_DATA,    f32_types,      tile_sizes,      120, BY_BROADCAST},
    {"data_types",       INNER_PRODUCT, DNL_BACKWARD_DATA,    gradient_types, tile_sizes,      100, BY_BROADCAST},
    {"data_blocks",      INNER_PRODUCT, DNL_BACKWARD_DATA,    gradient_types, block_sizes,      15, TASKS},
    {"weights",          INNER_PRODUCT, DNL_BACKWARD_WEIGHTS, f32_types,      tile_sizes,      120, BY_BROADCAST},
    {"weights_types",    INNER_PRODUCT, DNL_BACKWARD_WEIGHTS, gradient_types, tile_sizes,      100, BY_BROADCAST},
    {"weights_blocks",   INNER_PRODUCT, DNL_BACKWARD_WEIGHTS, gradient_types, block_sizes,      25, TASKS},
    {"weights_narrow",   INNER_PRODUCT, DNL_BACKWARD_WEIGHTS, training_types, narrow_sizes,    200, BY_BROADCAST},
    {"brgemm",           BRGEMM,        DNL_FORWARD,          f32_types,      tile_sizes,      150, BY_BROADCAST},
    {"brgemm_types",     BRGEMM,        DNL_FORWARD,          any_types,      tile_sizes,      176, BY_BROADCAST},
    {"map",              MAP,           DNL_FORWARD,          f32_types,      tile_sizes,      300, BY_MAP | BY_TRANSPOSE},
    {"map_types",        MAP,           DNL_FORWARD,          map_types,      tile_sizes,      320, BY_MAP | BY_TRANSPOSE},
    {"map_narrow",       MAP,           DNL_FORWARD,          f32_types,      narrow_sizes,    200, BY_TRANSPOSE},
    {"map_blocks",       MAP,           DNL_FORWARD,          f32_types,      large_map_sizes,  15, TASKS},
};
/* clang-format on */

static inline problem family_problem(const family *f, dnl_isa isa, int number)
{
    recipe r = {.kind = f->kind, .pass = f->pass, .isa = isa};
    f->types(&r, number);
    f->sizes(&r);
    return random_problem(&r);
}

static inline unsigned plan_shows(const problem *p, const dnl_info *info)
{
    const char *name = info->algorithm;
    unsigned shown = info->tasks > 1 && p->options.executor.workers > 1 ? TASKS : 0;
    shown |= strcmp(name, "broadcast") == 0 || strcmp(name, "tiles") == 0 ? BY_BROADCAST : 0;
    shown |= strcmp(name, "dot") == 0 ? BY_DOT : 0;
    shown |= strcmp(name, "map") == 0 ? BY_MAP : 0;
    shown |= strcmp(name, "transpose") == 0 ? BY_TRANSPOSE : 0;
    shown |= strcmp(name, "scatter") == 0 ? BY_SCATTER : 0;
    shown |= strstr(name, "in parts") ? IN_PARTS : 0;
    shown |= strstr(name, "trimmed") ? TRIMMED : 0;
    if (strncmp(name, "winograd", strlen("winograd")) == 0)
        shown |= p->tensor[WEIGHTS].constant ? WINOGRAD_CONSTANT : WINOGRAD_LIVE;
    if (p->kind == MATMUL && p->tensor[DST].rank == 2) {
        shown |= p->tensor[DST].shape[0] > info->mc ? M_BLOCKS : 0;
        shown |= p->tensor[DST].shape[1] > info->nc ? N_BLOCKS : 0;
        shown |= p->tensor[SRC].shape[1] > info->kc * info->splits ? K_BLOCKS : 0;
        shown |= info->splits > 1 ? SPLITS : 0;
    }
    return shown;
}

/* The cases that ran on each back end, which may be below max_isa. */
static int cases_on_isa[DNL_ISA_AMX + 1];

/* The cases are the tests LABEL/FAMILY/NUMBER. */
static inline void check_family(const char *label, const family *f, dnl_isa isa, int percent)
{
    int cases = (f->cases * percent + 99) / 100, done = 0;
    unsigned shown = 0;
    for (int number = 0; number < cases; number++) {
        if (!check_test("%s/%s/%d", label, f->name, number))
            continue;
        problem p = family_problem(f, isa, number);
        trial t;
        if (trial_open(&t, &p)) {
            dnl_info info = dnl_inspect(t.op);
            shown |= plan_shows(&p, &info);
            cases_on_isa[info.isa]++;
            trial_check(&t);
        }
        trial_close(&t);
        done++;
    }
    if (done >= f->cases && check_test("%s/%s", label, f->name))
        CHECK_THAT(!(f->reaches & ~shown), "no case reached plan %#x", f->reaches & ~shown);
}

static inline void check_families(const char *label, dnl_isa isa, int percent)
{
    for (int i = 0; i < COUNT(families); i++)
        check_family(label, &families[i], isa, percent);
}

#endif
