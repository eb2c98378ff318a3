/* The cache of dnl_sgemm from the inside: what it keeps, and what it forgets. */
#define DNNL_LITE_STATIC
#define DNNL_LITE_IMPLEMENTATION
#include "check.h"

/* At the price, the next shape that has no op gets one. */
static void set_debts(int32_t debt)
{
    for (int i = 0; i < DNL_SGEMM_BUFFERS; i++)
        dnl_atomic_store(&dnl_sgemm_cache.buffers[i].debt, debt);
}

/* Multiplies 1 x 1 matrices, with `shape` as their leading dimension. Returns whether it missed. */
static bool sgemm_misses(int shape, float alpha)
{
    int32_t before = dnl_atomic_load(&dnl_sgemm_cache.misses);
    float a = 2, b = 3, c = 0;
    set_debts(DNL_SGEMM_PRICE);
    CHECK(dnl_sgemm('N', 'N', 1, 1, 1, alpha, &a, shape, &b, shape, 0, &c, shape) == 0);
    CHECK(c == 6 * alpha);
    return dnl_atomic_load(&dnl_sgemm_cache.misses) != before;
}

static int ops_kept(void)
{
    int count = 0;
    for (int i = 0; i < DNL_SGEMM_ENTRIES; i++)
        count += dnl_sgemm_cache.entries[i].op != NULL;
    return count;
}

static int buffers_kept(void)
{
    int count = 0;
    for (int i = 0; i < DNL_SGEMM_BUFFERS; i++)
        count += dnl_sgemm_cache.buffers[i].memory != NULL;
    return count;
}

static void sgemm_keeps_hundreds_of_shapes(void)
{
    enum { SHAPES = 3 * DNL_SGEMM_ENTRIES / 4 };
    for (int shape = 1; shape <= SHAPES; shape++)
        CHECK(sgemm_misses(shape, 2));
    for (int shape = 1; shape <= SHAPES; shape++) /* alpha is no part of the shape */
        CHECK_THAT(!sgemm_misses(shape, 5), "shape %d was forgotten", shape);
    CHECK(ops_kept() == SHAPES);
    dnl_sgemm_release();
    CHECK(ops_kept() == 0);
}

static void sgemm_forgets_the_least_recent_shapes(void)
{
    enum { OFTEN = 1, ONCE = 2, LAST = 2 * DNL_SGEMM_ENTRIES };
    CHECK(sgemm_misses(OFTEN, 2));
    for (int shape = ONCE; shape <= LAST; shape++)
        CHECK(sgemm_misses(shape, 2) && !sgemm_misses(OFTEN, 2));
    CHECK(!sgemm_misses(LAST - 1, 2) && sgemm_misses(ONCE, 2));
    dnl_sgemm_release();
}

static void sgemm_leaves_taken_entries_alone(void)
{
    dnl_sgemm_entry *entries = dnl_sgemm_cache.entries, *first = entries;
    CHECK(sgemm_misses(1, 2));
    while (!first->op)
        first++;
    CHECK(dnl_try_hold(&first->taken));
    CHECK(sgemm_misses(1, 2) && !sgemm_misses(1, 2));
    dnl_sgemm_release();
    CHECK(first->op && ops_kept() == 1);

    for (int i = 0; i < DNL_SGEMM_ENTRIES; i++)
        CHECK(&entries[i] == first || dnl_try_hold(&entries[i].taken));
    CHECK(sgemm_misses(1, 2) && sgemm_misses(1, 2));
    for (int i = 0; i < DNL_SGEMM_ENTRIES; i++)
        dnl_let_go(&entries[i].taken);
    dnl_sgemm_release();
}

/* Squares a matrix of ones, with a transposed B, which must be packed into scratch. */
static void square(int n)
{
    enum { MOST = 96 };
    static float ones[MOST * MOST], c[MOST * MOST];
    for (int i = 0; i < n * n; i++)
        ones[i] = 1;
    set_debts(DNL_SGEMM_PRICE);
    CHECK(dnl_sgemm('T', 'T', n, n, n, 1, ones, n, ones, n, 0, c, n) == 0);
    CHECK(c[0] == (float)n && c[n * n - 1] == (float)n);
}

static void sgemm_shares_scratch_among_shapes(void)
{
    for (int n = 48; n <= 96; n += 8)
        square(n);
    CHECK(ops_kept() == 7 && buffers_kept() == 1);
    dnl_sgemm_release();
    CHECK(buffers_kept() == 0);

    for (int i = 0; i < DNL_SGEMM_BUFFERS; i++)
        dnl_atomic_store(&dnl_sgemm_cache.buffers[i].taken, 1);
    square(96);
    CHECK(buffers_kept() == 0);
    for (int i = 0; i < DNL_SGEMM_BUFFERS; i++)
        dnl_atomic_store(&dnl_sgemm_cache.buffers[i].taken, 0);
    dnl_sgemm_release();
}

/* Whether small shapes do without an op here. It takes one op to find out. */
static bool has_plain_products(void)
{
    sgemm_misses(1, 2);
    dnl_sgemm_release();
    if (!DNL_PORTABLE_AVX2 || !dnl_atomic_load(&dnl_sgemm_cache.lanes))
        check_skip("every shape has an op");
    return check_state.outcome != CHECK_SKIPPED;
}

static void sgemm_makes_an_op_once_it_would_pay(void)
{
    float a = 2, b = 3, c = 0;
    int calls = 0;
    if (!has_plain_products())
        return;
    set_debts(0);
    for (; ops_kept() == 0 && CHECK(calls < 5000); calls++)
        CHECK(dnl_sgemm('N', 'N', 1, 1, 1, 1, &a, 1, &b, 1, 1, &c, 1) == 0);
    CHECK(calls > 500 && c == 6 * (float)calls);
    dnl_sgemm_release();
}

static void check_bits_with_and_without_an_op(int most)
{
    enum { ROOM = (DNL_PLAIN_MOST_SIDE + 3) * (DNL_PLAIN_MOST_SIDE + 3) };
    static const float alphas[] = {1, 1, -0.3f}, betas[] = {0, 0, 1, 0.7f};
    static float a[ROOM], b[ROOM], c[2][ROOM];
    char ta = one_in(2) ? 'N' : 'T', tb = one_in(2) ? 'N' : 'T';
    int m = random_int(1, one_in(3) ? 4 : most), n = random_int(1, one_in(3) ? 4 : most);
    int k =
        random_int(1, (int)dnl_min(dnl_min(most, DNL_PLAIN_MOST_K), DNL_PLAIN_MOST_WORK / m / n));
    int gap = one_in(2) ? 0 : 3, lda = (ta == 'N' ? k : m) + gap, ldb = (tb == 'N' ? n : k) + gap;
    float alpha = RANDOM_OF(alphas), beta = RANDOM_OF(betas);
    bool underflows = one_in(8); /* every product is then -0 */
    int count = (most + 4) * (most + 2);
    for (int i = 0; i < count; i++) {
        a[i] = underflows ? 1e-30f : (float)random_int(-9999, 9999) / 777;
        b[i] = underflows ? -1e-30f : (float)random_int(-9999, 9999) / 777;
        c[0][i] = c[1][i] = (float)random_int(-9999, 9999) / 777;
    }
    for (int ops = 0; ops < 2; ops++) {
        set_debts(ops ? DNL_SGEMM_PRICE : -DNL_SGEMM_PRICE);
        CHECK(dnl_sgemm(ta, tb, m, n, k, alpha, a, lda, b, ldb, beta, c[ops], n + gap) == 0);
        CHECK(ops_kept() == ops || (m * n <= 64 && k > 48)); /* those may always have one */
    }
    CHECK_THAT(memcmp(c[0], c[1], (size_t)count * sizeof(float)) == 0,
               "%c%c m=%d n=%d k=%d alpha=%g beta=%g gap=%d", ta, tb, m, n, k, alpha, beta, gap);
    dnl_sgemm_release();
}

static void sgemm_gives_the_same_bits_with_and_without_an_op(void)
{
    dnl_cpu usual = *dnl_host_cpu();
    for (int round = 0; round < 2 && has_plain_products(); round++) {
        for (int i = 0; i < 600; i++)
            check_bits_with_and_without_an_op(i < 400 ? 24 : i < 570 ? 130 : DNL_PLAIN_MOST_SIDE);
        dnl_host.features &= ~(unsigned)DNL_CPU_AVX512;
    }
    dnl_host = usual;
}

int main(int argc, char **argv)
{
    check_begin(argc, argv);
    RUN(sgemm_keeps_hundreds_of_shapes);
    RUN(sgemm_forgets_the_least_recent_shapes);
    RUN(sgemm_shares_scratch_among_shapes);
    RUN(sgemm_leaves_taken_entries_alone);
    RUN(sgemm_makes_an_op_once_it_would_pay);
    RUN(sgemm_gives_the_same_bits_with_and_without_an_op);
    return check_end();
}
