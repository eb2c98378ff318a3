/* Moving a block of elements between two layouts: the loads and stores of lane programs. */
#ifndef DNL_PORTABLE_MOVE_H
#define DNL_PORTABLE_MOVE_H

#include "../base/types.h"
#include "vector.h"

/* The interpreter's loops are plain C with fixed counts, which compilers vectorize at -O2. gcc does
 * so unasked only from version 12. */
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 12 && defined(__OPTIMIZE__)
#define DNL_VECTORIZE __attribute__((optimize("tree-vectorize")))
#else
#define DNL_VECTORIZE
#endif

/* Elements in memory, with strides in bytes. */
typedef struct dnl_grid {
    char *start;
    int64_t row, col;
} dnl_grid;

/* At least one side has 32-bit elements. A narrow one is extended or cut as DNL_LANE_LOAD and
 * DNL_LANE_STORE say. */
typedef struct dnl_move {
    dnl_grid to, from;
    int to_size, from_size;
    bool is_signed;
    int64_t rows, cols;
} dnl_move;

DNL_INLINE uint32_t dnl_read_lane(const char *from, int size, bool is_signed)
{
    uint32_t lane;
    if (size == 4) {
        memcpy(&lane, from, 4);
    } else if (size == 2) {
        int16_t half;
        memcpy(&half, from, 2);
        lane = is_signed ? (uint32_t)half : (uint16_t)half;
    } else {
        lane = is_signed ? (uint32_t)(*(const signed char *)from) : *(const unsigned char *)from;
    }
    return lane;
}

DNL_INLINE void dnl_write_lane(char *to, int size, uint32_t lane)
{
    uint16_t half = (uint16_t)lane;
    if (size == 4)
        memcpy(to, &lane, 4);
    else if (size == 2)
        memcpy(to, &half, 2);
    else
        *(unsigned char *)to = (unsigned char)lane;
}

enum { DNL_RESIZE_RUN = 16 }; /* the bytes in the narrowest vector */

DNL_INLINE void dnl_resize_run(char *__restrict to, int to_size, const char *__restrict from,
                               int from_size, bool is_signed)
{
    for (int i = 0; i < DNL_RESIZE_RUN; i++)
        dnl_write_lane(to + i * to_size, to_size,
                       dnl_read_lane(from + i * from_size, from_size, is_signed));
}

/* Adjacent 32-bit elements, at least a vector of them in each row. It takes two vectors at a time,
 * which is a row of a panel. At the end of a row, vectors overlap. */
DNL_INLINE void dnl_copy_vectors(dnl_grid to, dnl_grid from, int64_t rows, int64_t cols, bool avx2)
{
    const int64_t vector = 4 * dnl_vector_lanes(avx2), bytes = 4 * cols;
    const int64_t second = dnl_min(vector, bytes - vector), last = bytes - vector - second;
    DNL_ROLLED
    for (int64_t row = 0; row < rows; row++) {
        char *target = to.start + row * to.row;
        const char *source = from.start + row * from.row;
        dnl_vector v, w;
        DNL_ROLLED
        for (int64_t at = 0; at < last; at += 2 * vector) {
            dnl_vector_load(&v, source + at, avx2);
            dnl_vector_load(&w, source + at + vector, avx2);
            dnl_vector_store(target + at, &v, avx2);
            dnl_vector_store(target + at + vector, &w, avx2);
        }
        dnl_vector_load(&v, source + last, avx2);
        dnl_vector_load(&w, source + last + second, avx2);
        dnl_vector_store(target + last, &v, avx2);
        dnl_vector_store(target + last + second, &w, avx2);
    }
}

/* The same, where each row of `from` is one element, repeated. */
DNL_INLINE void dnl_repeat_vectors(const dnl_move *move, int from_size, bool is_signed, bool avx2)
{
    const int64_t vector = 4 * dnl_vector_lanes(avx2), last = 4 * move->cols - vector;
    const dnl_grid to = move->to, from = move->from;
    DNL_ROLLED
    for (int64_t row = 0, rows = move->rows; row < rows; row++) {
        char *target = to.start + row * to.row;
        dnl_vector v;
        dnl_vector_splat(&v, dnl_read_lane(from.start + row * from.row, from_size, is_signed),
                         avx2);
        DNL_ROLLED
        for (int64_t at = 0; at < last; at += vector)
            dnl_vector_store(target + at, &v, avx2);
        dnl_vector_store(target + last, &v, avx2);
    }
}

/* The sizes are constants here. */
DNL_INLINE void dnl_move_rows(const dnl_move *move, int to_size, int from_size, bool is_signed,
                              bool avx2)
{
    const dnl_grid to = move->to, from = move->from;
    const int64_t rows = move->rows, cols = move->cols;
    const bool fills_vectors = to_size == 4 && to.col == 4 && cols >= dnl_vector_lanes(avx2);

    if (fills_vectors && from.col == 0) {
        dnl_repeat_vectors(move, from_size, is_signed, avx2);
    } else if (fills_vectors && from_size == 4 && from.col == 4) {
        dnl_copy_vectors(to, from, rows, cols, avx2);
    } else if (to_size != from_size && to.col == to_size && from.col == from_size &&
               cols >= DNL_RESIZE_RUN) {
        DNL_ROLLED
        for (int64_t row = 0; row < rows; row++) {
            DNL_ROLLED
            for (int64_t col = 0; col < cols; col += DNL_RESIZE_RUN) {
                int64_t at = dnl_min(col, cols - DNL_RESIZE_RUN);
                dnl_resize_run(to.start + row * to.row + at * to_size, to_size,
                               from.start + row * from.row + at * from_size, from_size, is_signed);
            }
        }
    } else {
        DNL_ROLLED
        for (int64_t row = 0; row < rows; row++) {
            DNL_ROLLED
            for (int64_t col = 0; col < cols; col++) {
                const char *source = from.start + row * from.row + col * from.col;
                dnl_write_lane(to.start + row * to.row + col * to.col, to_size,
                               dnl_read_lane(source, from_size, is_signed));
            }
        }
    }
}

/* 32-bit elements that are adjacent down the columns of `from`, and along the rows of `to`. */
DNL_INLINE void dnl_move_transposed(const dnl_move *move)
{
    const dnl_grid to = move->to, from = move->from;
    const int64_t rows = move->rows, cols = move->cols;
    for (int64_t col = 0; col < cols; col += 4) {
        char *target = to.start + dnl_min(col, cols - 4) * 4;
        const char *source = from.start + dnl_min(col, cols - 4) * from.col;
        DNL_ROLLED
        for (int64_t row = 0; row < rows - 4; row += 4)
            dnl_transpose_quads(target + row * to.row, to.row, source + row * 4, from.col);
        dnl_transpose_quads(target + (rows - 4) * to.row, to.row, source + (rows - 4) * 4,
                            from.col);
    }
}

DNL_INLINE void dnl_move_block(const dnl_move *move, bool avx2)
{
    if (move->to_size == move->from_size) {
        if (move->from.row == 4 && move->to.col == 4 && dnl_abs(move->from.col) > 4 &&
            move->rows >= 4 && move->cols >= 4)
            dnl_move_transposed(move);
        else
            dnl_move_rows(move, 4, 4, false, avx2);
    } else if (move->to_size == 2) {
        dnl_move_rows(move, 2, 4, false, avx2);
    } else if (move->to_size == 1) {
        dnl_move_rows(move, 1, 4, false, avx2);
    } else if (move->from_size == 2 && move->is_signed) {
        dnl_move_rows(move, 4, 2, true, avx2);
    } else if (move->from_size == 2) {
        dnl_move_rows(move, 4, 2, false, avx2);
    } else if (move->is_signed) {
        dnl_move_rows(move, 4, 1, true, avx2);
    } else {
        dnl_move_rows(move, 4, 1, false, avx2);
    }
}

DNL_VECTORIZE DNL_FOR_BASELINE static void dnl_move_baseline(const dnl_move *move)
{
    dnl_move_block(move, false);
}

#if DNL_PORTABLE_AVX2
DNL_VECTORIZE DNL_FOR_AVX2 static void dnl_move_avx2(const dnl_move *move)
{
    dnl_move_block(move, true);
}
#endif

static inline void dnl_run_move(const dnl_move *move, bool avx2)
{
    DNL_IF_AVX2(avx2 && move->cols >= 8, dnl_move_avx2(move))
    dnl_move_baseline(move);
}

#endif
