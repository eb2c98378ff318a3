/* How Intel's syntax writes each row of the encoder's tables. */
#ifndef TESTS_ENCODER_FORMS_H
#define TESTS_ENCODER_FORMS_H

#include "../check.h"

/* The operands in Intel's order, a letter each:
 *
 *     v  a vector      r  a general register      k  a mask      t  a tile
 *     c  a vector, or under EVEX a mask           i  a number    I  a vector, named in the number
 *
 * and one r/m operand, which is memory, or else:
 *
 *     V  a vector      H  half of one             Q  a quarter   X  16 bytes  K  a mask
 *     R  a general register                       E  its low 32 bits          M  nothing else
 *     S  nothing else, and the address has an index */
static const char rm_letters[] = "VHQXKREMS";

enum {
    BROADCASTS = 1, /* under EVEX */
    NO_MASK = 2,
    NO_VEX_MEMORY = 4,
    NOT_16 = 8, /* the widths that it lacks */
    ONLY_16 = 16,
    ONLY_64 = 32
};

typedef struct form {
    const char *name, *operands;
    int flags;
    const char *evex_name; /* if it differs */
} form;

#define FORM(op, text, letters, options) [op] = {text, letters, options, NULL}

static const form vector_forms[DNL_VECTOR_OPS] = {
    FORM(DNL_VMOVUPS, "vmovups", "vV", 0),
    FORM(DNL_VMOVUPS_TO, "vmovups", "Vv", 0),
    FORM(DNL_VMOVDQU8, "vmovdqu8", "vV", 0),
    FORM(DNL_VMOVDQU16, "vmovdqu16", "vV", 0),
    FORM(DNL_VMOVDQU16_TO, "vmovdqu16", "Vv", 0),
    FORM(DNL_VMASKMOVPS, "vmaskmovps", "vvM", 0),
    FORM(DNL_VBROADCASTSS, "vbroadcastss", "vX", 0),
    FORM(DNL_VPBROADCASTW, "vpbroadcastw", "vX", 0),
    FORM(DNL_VPBROADCASTB, "vpbroadcastb", "vX", 0),
    FORM(DNL_KMOVQ, "kmovq", "kK", ONLY_16),
    FORM(DNL_VADDPS, "vaddps", "vvV", BROADCASTS),
    FORM(DNL_VSUBPS, "vsubps", "vvV", BROADCASTS),
    FORM(DNL_VMULPS, "vmulps", "vvV", BROADCASTS),
    FORM(DNL_VDIVPS, "vdivps", "vvV", BROADCASTS),
    FORM(DNL_VMINPS, "vminps", "vvV", BROADCASTS),
    FORM(DNL_VMAXPS, "vmaxps", "vvV", BROADCASTS),
    FORM(DNL_VSQRTPS, "vsqrtps", "vV", BROADCASTS),
    [DNL_VROUNDPS] = {"vroundps", "vVi", BROADCASTS, "vrndscaleps"},
    FORM(DNL_VFMADD132PS, "vfmadd132ps", "vvV", BROADCASTS),
    FORM(DNL_VFMADD213PS, "vfmadd213ps", "vvV", BROADCASTS),
    FORM(DNL_VFMADD231PS, "vfmadd231ps", "vvV", BROADCASTS),
    FORM(DNL_VFNMADD132PS, "vfnmadd132ps", "vvV", BROADCASTS),
    FORM(DNL_VFNMADD213PS, "vfnmadd213ps", "vvV", BROADCASTS),
    FORM(DNL_VFNMADD231PS, "vfnmadd231ps", "vvV", BROADCASTS),
    FORM(DNL_VCMPPS, "vcmpps", "cvVi", BROADCASTS),
    FORM(DNL_VBLENDVPS, "vblendvps", "vvVI", 0),
    FORM(DNL_VBLENDPS, "vblendps", "vvVi", 0),
    FORM(DNL_VBLENDMPS, "vblendmps", "vvV", BROADCASTS),
    FORM(DNL_VANDPS, "vandps", "vvV", BROADCASTS),
    FORM(DNL_VORPS, "vorps", "vvV", BROADCASTS),
    FORM(DNL_VXORPS, "vxorps", "vvV", BROADCASTS),
    FORM(DNL_VPADDD, "vpaddd", "vvV", BROADCASTS),
    FORM(DNL_VPSUBD, "vpsubd", "vvV", BROADCASTS),
    FORM(DNL_VPSUBW, "vpsubw", "vvV", 0),
    FORM(DNL_VPTESTNMD, "vptestnmd", "cvV", BROADCASTS),
    FORM(DNL_VPMULLD, "vpmulld", "vvV", BROADCASTS),
    FORM(DNL_VPMINSD, "vpminsd", "vvV", BROADCASTS),
    FORM(DNL_VPMAXSD, "vpmaxsd", "vvV", BROADCASTS),
    FORM(DNL_VPSRLD, "vpsrld", "vVi", BROADCASTS | NO_VEX_MEMORY),
    FORM(DNL_VPSRAD, "vpsrad", "vVi", BROADCASTS | NO_VEX_MEMORY),
    FORM(DNL_VPSLLD, "vpslld", "vVi", BROADCASTS | NO_VEX_MEMORY),
    FORM(DNL_VPMADDWD, "vpmaddwd", "vvV", 0),
    FORM(DNL_VPDPBUSD, "vpdpbusd", "vvV", BROADCASTS),
    FORM(DNL_VDPBF16PS, "vdpbf16ps", "vvV", BROADCASTS),
    FORM(DNL_VCVTTPS2DQ, "vcvttps2dq", "vV", BROADCASTS),
    FORM(DNL_VCVTDQ2PS, "vcvtdq2ps", "vV", BROADCASTS),
    FORM(DNL_VCVTPH2PS, "vcvtph2ps", "vH", 0),
    FORM(DNL_VCVTPS2PH_TO, "vcvtps2ph", "Hvi", 0),
    FORM(DNL_VCVTNE2PS2BF16, "vcvtne2ps2bf16", "vvV", BROADCASTS),
    FORM(DNL_VPMOVZXWD, "vpmovzxwd", "vH", 0),
    FORM(DNL_VPMOVSXWD, "vpmovsxwd", "vH", 0),
    FORM(DNL_VPMOVZXBW, "vpmovzxbw", "vH", 0),
    FORM(DNL_VPMOVSXBW, "vpmovsxbw", "vH", 0),
    FORM(DNL_VPMOVZXBD, "vpmovzxbd", "vQ", 0),
    FORM(DNL_VPMOVSXBD, "vpmovsxbd", "vQ", 0),
    FORM(DNL_VPMOVDW_TO, "vpmovdw", "Hv", 0),
    FORM(DNL_VPMOVDB_TO, "vpmovdb", "Qv", 0),
    FORM(DNL_VUNPCKLPS, "vunpcklps", "vvV", BROADCASTS),
    FORM(DNL_VUNPCKHPS, "vunpckhps", "vvV", BROADCASTS),
    FORM(DNL_VPUNPCKLBW, "vpunpcklbw", "vvV", 0),
    FORM(DNL_VPUNPCKHBW, "vpunpckhbw", "vvV", 0),
    FORM(DNL_VPUNPCKLWD, "vpunpcklwd", "vvV", 0),
    FORM(DNL_VPUNPCKHWD, "vpunpckhwd", "vvV", 0),
    FORM(DNL_VSHUFPS, "vshufps", "vvVi", BROADCASTS),
    FORM(DNL_VPSHUFB, "vpshufb", "vvV", 0),
    FORM(DNL_VPERMPS, "vpermps", "vvV", BROADCASTS | NOT_16),
    FORM(DNL_VPERMI2PS, "vpermi2ps", "vvV", BROADCASTS),
    FORM(DNL_VPERMQ, "vpermq", "vVi", NOT_16),
    FORM(DNL_VPERM2F128, "vperm2f128", "vvVi", NOT_16),
    FORM(DNL_VSHUFF32X4, "vshuff32x4", "vvVi", BROADCASTS | NOT_16),
    FORM(DNL_VINSERTF32X8, "vinsertf32x8", "vvHi", ONLY_64),
    [DNL_VINSERTF128] = {"vinsertf128", "vvXi", NOT_16, "vinsertf32x4"},
    [DNL_VEXTRACTF128_TO] = {"vextractf128", "Xvi", NOT_16, "vextractf32x4"},
    FORM(DNL_VPINSRB, "vpinsrb", "vvEi", ONLY_16 | NO_MASK),
    FORM(DNL_VPINSRW, "vpinsrw", "vvEi", ONLY_16 | NO_MASK),
    FORM(DNL_VPINSRD, "vpinsrd", "vvEi", ONLY_16 | NO_MASK),
    FORM(DNL_VPINSRQ, "vpinsrq", "vvRi", ONLY_16 | NO_MASK),
    FORM(DNL_VPEXTRB_TO, "vpextrb", "Evi", ONLY_16 | NO_MASK),
    FORM(DNL_VPEXTRW_TO, "vpextrw", "Evi", ONLY_16 | NO_MASK),
    FORM(DNL_VPEXTRD_TO, "vpextrd", "Evi", ONLY_16 | NO_MASK),
    FORM(DNL_VPEXTRQ_TO, "vpextrq", "Rvi", ONLY_16 | NO_MASK),
    FORM(DNL_LDTILECFG, "ldtilecfg", "M", ONLY_16),
    FORM(DNL_TILERELEASE, "tilerelease", "", ONLY_16),
    FORM(DNL_TILEZERO, "tilezero", "t", ONLY_16),
    FORM(DNL_TILELOADD, "tileloadd", "tS", ONLY_16),
    FORM(DNL_TILELOADDT1, "tileloaddt1", "tS", ONLY_16),
    FORM(DNL_TILESTORED_TO, "tilestored", "St", ONLY_16),
    FORM(DNL_TDPBF16PS, "tdpbf16ps", "ttt", ONLY_16),
    FORM(DNL_TDPFP16PS, "tdpfp16ps", "ttt", ONLY_16),
    FORM(DNL_TDPBSSD, "tdpbssd", "ttt", ONLY_16),
    FORM(DNL_TDPBSUD, "tdpbsud", "ttt", ONLY_16),
    FORM(DNL_TDPBUSD, "tdpbusd", "ttt", ONLY_16),
    FORM(DNL_TDPBUUD, "tdpbuud", "ttt", ONLY_16),
};

static const form scalar_forms[DNL_SCALAR_OPS] = {
    FORM(DNL_X_MOV, "mov", "rR", 0),
    FORM(DNL_X_MOV_TO, "mov", "Rr", 0),
    FORM(DNL_X_MOV_I, "mov", "Ri", 0),
    FORM(DNL_X_LEA, "lea", "rM", 0),
    FORM(DNL_X_ADD, "add", "rR", 0),
    FORM(DNL_X_ADD_I, "add", "Ri", 0),
    FORM(DNL_X_SUB, "sub", "rR", 0),
    FORM(DNL_X_SUB_I, "sub", "Ri", 0),
    FORM(DNL_X_AND_I, "and", "Ri", 0),
    FORM(DNL_X_CMP, "cmp", "rR", 0),
    FORM(DNL_X_CMP_I, "cmp", "Ri", 0),
    FORM(DNL_X_CMOVL, "cmovl", "rR", 0),
    FORM(DNL_X_CMOVG, "cmovg", "rR", 0),
    FORM(DNL_X_IMUL_I, "imul", "rRi", 0),
    FORM(DNL_X_PUSH, "push", "R", 0),
    FORM(DNL_X_POP, "pop", "R", 0),
    FORM(DNL_X_PREFETCHT1, "prefetcht1", "M", 0),
};

#define ROW_NAME(name, ...) #name,
static const char *const vector_names[] = {DNL_X86_VECTOR_INSTRUCTIONS(ROW_NAME)};
static const char *const scalar_names[] = {DNL_X86_SCALAR_INSTRUCTIONS(ROW_NAME)};

#endif
