/* The element types. */
#ifndef DNL_BASE_TYPES_H
#define DNL_BASE_TYPES_H

#include "common.h"

/* Back ends without an exact 8-bit multiply hold A in this type. Users never see it. */
#define DNL_S16 ((dnl_type)(DNL_U8 + 1))

/* A store of this type takes an f32 and rounds it to bf16. In a product's kernel, it turns
 * subnormals into zero. It is only for a back end that says `rounds_bf16`. */
#define DNL_ROUNDED_BF16 ((dnl_type)(DNL_U8 + 2))

static const struct {
    const char *name;
    int size;
} dnl_types[] = {{"none", 0},    {"f32", 4},     {"bf16", 2},        {"f16", 2},
                 {"f8_e4m3", 1}, {"f8_e5m2", 1}, {"s32", 4},         {"s8", 1},
                 {"u8", 1},      {"s16", 2},     {"rounded bf16", 2}};

static inline int dnl_type_size(dnl_type type)
{
    return dnl_types[type].size;
}

static inline const char *dnl_type_name(dnl_type type)
{
    return dnl_types[type].name;
}

static inline bool dnl_is_int8(dnl_type type)
{
    return type == DNL_S8 || type == DNL_U8;
}

static inline bool dnl_is_integer(dnl_type type)
{
    return type == DNL_S32 || type == DNL_S16 || dnl_is_int8(type);
}

static inline bool dnl_is_fp8(dnl_type type)
{
    return type == DNL_F8_E4M3 || type == DNL_F8_E5M2;
}

#endif
