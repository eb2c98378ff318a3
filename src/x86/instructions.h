/* The x86 instructions that the generators use, as data. Intel's manual writes a row such as
 * VADDPS as "VEX.0F.W0 58 /r". */
#ifndef DNL_X86_INSTRUCTIONS_H
#define DNL_X86_INSTRUCTIONS_H

#include "../base/common.h"

/* The mandatory prefix and the opcode map, numbered as VEX and EVEX number them. */
enum { DNL_X86_NP, DNL_X86_66, DNL_X86_F3, DNL_X86_F2 };
enum { DNL_X86_PLAIN, DNL_X86_0F, DNL_X86_0F38, DNL_X86_0F3A };

enum { DNL_X86_VEX = 1, DNL_X86_EVEX = 2, DNL_X86_BOTH = 3 };

/* The bytes that a memory operand covers, which is also the unit of EVEX's one-byte displacement:
 * a number, or a share of the vector. */
enum { DNL_X86_FULL = -1, DNL_X86_HALF = -2, DNL_X86_QUARTER = -4 };

/* `digit` is an opcode extension that takes the place of the register operand, or -1.
 * A name that ends in _TO writes its r/m operand. */
/* clang-format off */
#define DNL_X86_VECTOR_INSTRUCTIONS(ROW) \
    /*  name            prefix map  opcode digit W encodings memory */ \
    ROW(VMOVUPS,        NP, 0F,   0x10, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VMOVUPS_TO,     NP, 0F,   0x11, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VMOVDQU8,       F2, 0F,   0x6F, -1, 0, EVEX, DNL_X86_FULL) \
    ROW(VMOVDQU16,      F2, 0F,   0x6F, -1, 1, EVEX, DNL_X86_FULL) \
    ROW(VMOVDQU16_TO,   F2, 0F,   0x7F, -1, 1, EVEX, DNL_X86_FULL) \
    ROW(VMASKMOVPS,     66, 0F38, 0x2C, -1, 0, VEX,  DNL_X86_FULL) \
    ROW(VBROADCASTSS,   66, 0F38, 0x18, -1, 0, BOTH, 4) \
    ROW(VPBROADCASTW,   66, 0F38, 0x79, -1, 0, BOTH, 2) \
    ROW(VPBROADCASTB,   66, 0F38, 0x78, -1, 0, BOTH, 1) \
    ROW(KMOVQ,          NP, 0F,   0x90, -1, 1, VEX,  8) \
    /* Floating point */ \
    ROW(VADDPS,         NP, 0F,   0x58, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VSUBPS,         NP, 0F,   0x5C, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VMULPS,         NP, 0F,   0x59, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VDIVPS,         NP, 0F,   0x5E, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VMINPS,         NP, 0F,   0x5D, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VMAXPS,         NP, 0F,   0x5F, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VSQRTPS,        NP, 0F,   0x51, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VROUNDPS,       66, 0F3A, 0x08, -1, 0, BOTH, DNL_X86_FULL) /* EVEX: vrndscaleps */ \
    ROW(VFMADD132PS,    66, 0F38, 0x98, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VFMADD213PS,    66, 0F38, 0xA8, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VFMADD231PS,    66, 0F38, 0xB8, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VFNMADD132PS,   66, 0F38, 0x9C, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VFNMADD213PS,   66, 0F38, 0xAC, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VFNMADD231PS,   66, 0F38, 0xBC, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VCMPPS,         NP, 0F,   0xC2, -1, 0, BOTH, DNL_X86_FULL) /* EVEX: into a mask */ \
    ROW(VBLENDVPS,      66, 0F3A, 0x4A, -1, 0, VEX,  DNL_X86_FULL) \
    ROW(VBLENDPS,       66, 0F3A, 0x0C, -1, 0, VEX,  DNL_X86_FULL) \
    ROW(VBLENDMPS,      66, 0F38, 0x65, -1, 0, EVEX, DNL_X86_FULL) \
    /* Bits and integers */ \
    ROW(VANDPS,         NP, 0F,   0x54, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VORPS,          NP, 0F,   0x56, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VXORPS,         NP, 0F,   0x57, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPADDD,         66, 0F,   0xFE, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSUBD,         66, 0F,   0xFA, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSUBW,         66, 0F,   0xF9, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPTESTNMD,      F3, 0F38, 0x27, -1, 0, EVEX, DNL_X86_FULL) \
    ROW(VPMULLD,        66, 0F38, 0x40, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPMINSD,        66, 0F38, 0x39, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPMAXSD,        66, 0F38, 0x3D, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSRLD,         66, 0F,   0x72,  2, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSRAD,         66, 0F,   0x72,  4, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSLLD,         66, 0F,   0x72,  6, 0, BOTH, DNL_X86_FULL) \
    /* Dot products within each lane */ \
    ROW(VPMADDWD,       66, 0F,   0xF5, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPDPBUSD,       66, 0F38, 0x50, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VDPBF16PS,      F3, 0F38, 0x52, -1, 0, EVEX, DNL_X86_FULL) \
    /* Conversions */ \
    ROW(VCVTTPS2DQ,     F3, 0F,   0x5B, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VCVTDQ2PS,      NP, 0F,   0x5B, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VCVTPH2PS,      66, 0F38, 0x13, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VCVTPS2PH_TO,   66, 0F3A, 0x1D, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VCVTNE2PS2BF16, F2, 0F38, 0x72, -1, 0, EVEX, DNL_X86_FULL) \
    ROW(VPMOVZXWD,      66, 0F38, 0x33, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VPMOVSXWD,      66, 0F38, 0x23, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VPMOVZXBW,      66, 0F38, 0x30, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VPMOVSXBW,      66, 0F38, 0x20, -1, 0, BOTH, DNL_X86_HALF) \
    ROW(VPMOVZXBD,      66, 0F38, 0x31, -1, 0, BOTH, DNL_X86_QUARTER) \
    ROW(VPMOVSXBD,      66, 0F38, 0x21, -1, 0, BOTH, DNL_X86_QUARTER) \
    ROW(VPMOVDW_TO,     F3, 0F38, 0x33, -1, 0, EVEX, DNL_X86_HALF) \
    ROW(VPMOVDB_TO,     F3, 0F38, 0x31, -1, 0, EVEX, DNL_X86_QUARTER) \
    /* Shuffles */ \
    ROW(VUNPCKLPS,      NP, 0F,   0x14, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VUNPCKHPS,      NP, 0F,   0x15, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPUNPCKLBW,     66, 0F,   0x60, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPUNPCKHBW,     66, 0F,   0x68, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPUNPCKLWD,     66, 0F,   0x61, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPUNPCKHWD,     66, 0F,   0x69, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VSHUFPS,        NP, 0F,   0xC6, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPSHUFB,        66, 0F38, 0x00, -1, 0, VEX,  DNL_X86_FULL) \
    ROW(VPERMPS,        66, 0F38, 0x16, -1, 0, BOTH, DNL_X86_FULL) \
    ROW(VPERMI2PS,      66, 0F38, 0x77, -1, 0, EVEX, DNL_X86_FULL) \
    ROW(VPERMQ,         66, 0F3A, 0x00, -1, 1, VEX,  DNL_X86_FULL) \
    ROW(VPERM2F128,     66, 0F3A, 0x06, -1, 0, VEX,  DNL_X86_FULL) \
    ROW(VSHUFF32X4,     66, 0F3A, 0x23, -1, 0, EVEX, DNL_X86_FULL) \
    /* Parts of a vector */ \
    ROW(VINSERTF128,    66, 0F3A, 0x18, -1, 0, BOTH, 16) /* EVEX: vinsertf32x4 */ \
    ROW(VINSERTF32X8,   66, 0F3A, 0x1A, -1, 0, EVEX, 32) \
    ROW(VEXTRACTF128_TO,66, 0F3A, 0x19, -1, 0, BOTH, 16) /* EVEX: vextractf32x4 */ \
    ROW(VPINSRB,        66, 0F3A, 0x20, -1, 0, BOTH, 1) \
    ROW(VPINSRW,        66, 0F,   0xC4, -1, 0, BOTH, 2) \
    ROW(VPINSRD,        66, 0F3A, 0x22, -1, 0, BOTH, 4) \
    ROW(VPINSRQ,        66, 0F3A, 0x22, -1, 1, BOTH, 8) \
    ROW(VPEXTRB_TO,     66, 0F3A, 0x14, -1, 0, BOTH, 1) \
    ROW(VPEXTRW_TO,     66, 0F3A, 0x15, -1, 0, BOTH, 2) \
    ROW(VPEXTRD_TO,     66, 0F3A, 0x16, -1, 0, BOTH, 4) \
    ROW(VPEXTRQ_TO,     66, 0F3A, 0x16, -1, 1, BOTH, 8) \
    /* Tiles */ \
    ROW(LDTILECFG,      NP, 0F38, 0x49,  0, 0, VEX,  64) \
    ROW(TILERELEASE,    NP, 0F38, 0x49,  0, 0, VEX,  64) \
    ROW(TILEZERO,       F2, 0F38, 0x49, -1, 0, VEX,  64) \
    ROW(TILELOADD,      F2, 0F38, 0x4B, -1, 0, VEX,  64) \
    ROW(TILELOADDT1,    66, 0F38, 0x4B, -1, 0, VEX,  64) \
    ROW(TILESTORED_TO,  F3, 0F38, 0x4B, -1, 0, VEX,  64) \
    ROW(TDPBF16PS,      F3, 0F38, 0x5C, -1, 0, VEX,  64) \
    ROW(TDPFP16PS,      F2, 0F38, 0x5C, -1, 0, VEX,  64) \
    ROW(TDPBSSD,        F2, 0F38, 0x5E, -1, 0, VEX,  64) \
    ROW(TDPBSUD,        F3, 0F38, 0x5E, -1, 0, VEX,  64) \
    ROW(TDPBUSD,        66, 0F38, 0x5E, -1, 0, VEX,  64) \
    ROW(TDPBUUD,        NP, 0F38, 0x5E, -1, 0, VEX,  64)

/* A name that ends in _I takes a 32-bit immediate. */
#define DNL_X86_SCALAR_INSTRUCTIONS(ROW) \
    /*  name        map    opcode digit W */ \
    ROW(MOV,        PLAIN, 0x8B, -1, 1) \
    ROW(MOV_TO,     PLAIN, 0x89, -1, 1) \
    ROW(MOV_I,      PLAIN, 0xC7,  0, 1) \
    ROW(LEA,        PLAIN, 0x8D, -1, 1) \
    ROW(ADD,        PLAIN, 0x03, -1, 1) \
    ROW(ADD_I,      PLAIN, 0x81,  0, 1) \
    ROW(SUB,        PLAIN, 0x2B, -1, 1) \
    ROW(SUB_I,      PLAIN, 0x81,  5, 1) \
    ROW(AND_I,      PLAIN, 0x81,  4, 1) \
    ROW(CMP,        PLAIN, 0x3B, -1, 1) \
    ROW(CMP_I,      PLAIN, 0x81,  7, 1) \
    ROW(CMOVL,      0F,    0x4C, -1, 1) \
    ROW(CMOVG,      0F,    0x4F, -1, 1) \
    ROW(IMUL_I,     PLAIN, 0x69, -1, 1) \
    ROW(PUSH,       PLAIN, 0xFF,  6, 0) \
    ROW(POP,        PLAIN, 0x8F,  0, 0) \
    ROW(PREFETCHT1, 0F,    0x18,  2, 0)

#define DNL_OP_NAME(name, ...) DNL_##name,
typedef enum dnl_vector_op { DNL_X86_VECTOR_INSTRUCTIONS(DNL_OP_NAME) DNL_VECTOR_OPS } dnl_vector_op;
#undef DNL_OP_NAME
#define DNL_OP_NAME(name, ...) DNL_X_##name,
typedef enum dnl_scalar_op { DNL_X86_SCALAR_INSTRUCTIONS(DNL_OP_NAME) DNL_SCALAR_OPS } dnl_scalar_op;
#undef DNL_OP_NAME

typedef struct dnl_instruction {
    uint8_t prefix, map, opcode;
    int8_t digit;
    uint8_t w, encodings;
    int8_t memory;
} dnl_instruction;

#define DNL_OP_ROW(name, prefix, map, opcode, digit, w, encodings, memory) \
    {DNL_X86_##prefix, DNL_X86_##map, opcode, digit, w, DNL_X86_##encodings, memory},
static const dnl_instruction dnl_vector_ops[] = {DNL_X86_VECTOR_INSTRUCTIONS(DNL_OP_ROW)};
#undef DNL_OP_ROW
#define DNL_OP_ROW(name, map, opcode, digit, w) {DNL_X86_NP, DNL_X86_##map, opcode, digit, w, 0, 1},
static const dnl_instruction dnl_scalar_ops[] = {DNL_X86_SCALAR_INSTRUCTIONS(DNL_OP_ROW)};
#undef DNL_OP_ROW
/* clang-format on */

#endif
