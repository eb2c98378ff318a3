/* What the processor can do. Reading CPUID is kept apart from making sense of it, so that tests
 * can describe processors that they do not have. */
#ifndef DNL_PLATFORM_CPU_H
#define DNL_PLATFORM_CPU_H

#include "atomic.h"

/* Each is set only if the system has enabled its registers too. */
enum {
    DNL_CPU_AVX2 = 1 << 0, /* with FMA and F16C */
    DNL_CPU_AVX_VNNI = 1 << 1,
    DNL_CPU_AVX512 = 1 << 2, /* F, BW, DQ and VL */
    DNL_CPU_AVX512_VNNI = 1 << 3,
    DNL_CPU_AVX512_BF16 = 1 << 4,
    DNL_CPU_AMX = 1 << 5, /* tiles, int8 and bf16 */
    DNL_CPU_AMX_FP16 = 1 << 6
};

typedef enum dnl_permission { DNL_ASK_SYSTEM, DNL_GRANTED, DNL_REFUSED } dnl_permission;

/* The speeds in which the makers' cores differ enough to change a plan. */
typedef struct dnl_speeds {
    double wide_load; /* the cycles that a load of 64 bytes takes up */
    double shuffle;   /* and a shuffle */
    /* Bytes a cycle from L3, read as one stream and as several, and from memory. */
    double one_stream, many_streams, memory;
    int streams; /* that the prefetchers follow at once */
} dnl_speeds;

/* Measured on Ice Lake and Zen 5. */
static const dnl_speeds dnl_intel_speeds = {0.85, 1, 7, 9, 5, 16};
#if DNL_X86_64
static const dnl_speeds dnl_amd_speeds = {0.52, 0.5, 24, 19, 11, 96};
#endif

typedef struct dnl_cpu {
    unsigned features;
    int64_t l1_bytes, l2_bytes;    /* the data caches of one core */
    dnl_permission amx_permission; /* a test's way to answer for the system */
    dnl_speeds speeds;
} dnl_cpu;

/* The cycles to stream so many bytes, if they are too many for L2. Other cores share L3, so its
 * whole size is not counted on. */
static inline double dnl_stream_cycles(const dnl_cpu *cpu, double bytes)
{
    const double l3_share = 20 << 20;
    return bytes / (bytes < l3_share ? cpu->speeds.one_stream : cpu->speeds.memory);
}

/* For a processor that does not say. Blocks that are too small cost less than ones too large. */
static dnl_cpu dnl_default_cpu(void)
{
#if defined(__APPLE__) && defined(__aarch64__)
    dnl_cpu cpu = {0, 64 << 10, 2 << 20, DNL_ASK_SYSTEM, dnl_intel_speeds};
#else
    dnl_cpu cpu = {0, 32 << 10, 512 << 10, DNL_ASK_SYSTEM, dnl_intel_speeds};
#endif
    return cpu;
}

#if DNL_X86_64

typedef struct dnl_leaf {
    uint32_t eax, ebx, ecx, edx;
} dnl_leaf;

/* What the processor reports. A leaf that it lacks is zero. */
typedef struct dnl_cpuid {
    dnl_leaf basic;          /* leaf 1 */
    dnl_leaf extended[2];    /* leaf 7 */
    dnl_leaf caches[4];      /* leaf 4, which Intel fills */
    dnl_leaf amd_l1, amd_l2; /* leaves 0x80000005 and 0x80000006 */
    uint32_t xcr0;           /* the registers that the system saves when it switches threads */
} dnl_cpuid;

enum {
    DNL_OSXSAVE_BIT = 27,     /* of basic.ecx: XCR0 can be read */
    DNL_XCR0_YMM = 0x6,       /* xmm, and the upper halves of ymm */
    DNL_XCR0_ZMM = 0xe0,      /* masks, the upper halves of zmm0-15, and zmm16-31 */
    DNL_XCR0_TILES = 0x60000, /* the tile configuration and the tiles */
    DNL_TILE_DATA_STATE = 18  /* the number of the last of those bits */
};

static bool dnl_bit(uint32_t word, int bit)
{
    return word >> bit & 1;
}

static bool dnl_system_saves(const dnl_cpuid *id, uint32_t registers)
{
    return dnl_bit(id->basic.ecx, DNL_OSXSAVE_BIT) && (id->xcr0 & registers) == registers;
}

/* Each level counts only on top of the one before, since its kernels use both. */
DNL_COLD static unsigned dnl_cpuid_features(const dnl_cpuid *id)
{
    const dnl_leaf *first = &id->extended[0], *second = &id->extended[1];

    bool fma = dnl_bit(id->basic.ecx, 12), avx = dnl_bit(id->basic.ecx, 28);
    bool f16c = dnl_bit(id->basic.ecx, 29), avx2 = dnl_bit(first->ebx, 5);
    if (!(avx && avx2 && fma && f16c && dnl_system_saves(id, DNL_XCR0_YMM)))
        return 0;
    unsigned features = DNL_CPU_AVX2;
    features |= dnl_bit(second->eax, 4) ? DNL_CPU_AVX_VNNI : 0;

    bool f = dnl_bit(first->ebx, 16), dq = dnl_bit(first->ebx, 17);
    bool bw = dnl_bit(first->ebx, 30), vl = dnl_bit(first->ebx, 31);
    if (!(f && dq && bw && vl && dnl_system_saves(id, DNL_XCR0_ZMM)))
        return features;
    features |= DNL_CPU_AVX512;
    features |= dnl_bit(first->ecx, 11) ? DNL_CPU_AVX512_VNNI : 0;
    features |= dnl_bit(second->eax, 5) ? DNL_CPU_AVX512_BF16 : 0;

    bool bf16 = dnl_bit(first->edx, 22), tile = dnl_bit(first->edx, 24);
    bool int8 = dnl_bit(first->edx, 25);
    if (!(tile && bf16 && int8 && dnl_system_saves(id, DNL_XCR0_TILES)))
        return features;
    features |= DNL_CPU_AMX;
    features |= dnl_bit(second->eax, 21) ? DNL_CPU_AMX_FP16 : 0;
    return features;
}

/* The data cache of level 1 or 2, or 0 if none is reported. */
DNL_COLD static int64_t dnl_cpuid_cache_bytes(const dnl_cpuid *id, uint32_t level)
{
    for (int i = 0; i < DNL_COUNT(id->caches); i++) {
        const dnl_leaf *cache = &id->caches[i];
        uint32_t type = cache->eax & 31; /* 1: data, 2: instructions, 3: both */
        if ((type == 1 || type == 3) && (cache->eax >> 5 & 7) == level) {
            int64_t ways = (cache->ebx >> 22) + 1, partitions = (cache->ebx >> 12 & 0x3ff) + 1;
            int64_t line = (cache->ebx & 0xfff) + 1, sets = (cache->ecx & 0xffffff) + 1;
            return ways * partitions * line * sets;
        }
    }
    return (int64_t)(level == 1 ? id->amd_l1.ecx >> 24 : id->amd_l2.ecx >> 16) << 10;
}

/* A hypervisor may make up the caches, so a size that no real core has is ignored. */
static dnl_cpu dnl_cpu_from(const dnl_cpuid *id)
{
    dnl_cpu cpu = dnl_default_cpu();
    int64_t l1 = dnl_cpuid_cache_bytes(id, 1), l2 = dnl_cpuid_cache_bytes(id, 2);
    cpu.features = dnl_cpuid_features(id);
    if (id->amd_l1.ecx)
        cpu.speeds = dnl_amd_speeds;
    if (l1 >= 16 << 10 && l1 <= 128 << 10)
        cpu.l1_bytes = l1;
    if (l2 >= 256 << 10 && l2 <= 4 << 20)
        cpu.l2_bytes = l2;
    return cpu;
}

static dnl_leaf dnl_read_leaf(uint32_t number, uint32_t subleaf)
{
    dnl_leaf leaf;
#if DNL_GNU_C
    __asm__ __volatile__("cpuid"
                         : "=a"(leaf.eax), "=b"(leaf.ebx), "=c"(leaf.ecx), "=d"(leaf.edx)
                         : "a"(number), "c"(subleaf));
#else
    int registers[4];
    __cpuidex(registers, (int)number, (int)subleaf);
    memcpy(&leaf, registers, sizeof leaf);
#endif
    return leaf;
}

static uint32_t dnl_read_xcr0(void)
{
#if DNL_GNU_C
    uint32_t low, high;
    __asm__ __volatile__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#else
    return (uint32_t)_xgetbv(0);
#endif
}

/* A leaf past the last gives another leaf's values, so each range's limit is read first. */
DNL_COLD static dnl_cpuid dnl_read_cpuid(void)
{
    dnl_cpuid id;
    DNL_CLEAR(id);
    uint32_t last = dnl_read_leaf(0, 0).eax;
    id.basic = dnl_read_leaf(1, 0);
    if (dnl_bit(id.basic.ecx, DNL_OSXSAVE_BIT))
        id.xcr0 = dnl_read_xcr0();
    if (last >= 7)
        id.extended[0] = dnl_read_leaf(7, 0);
    if (id.extended[0].eax >= 1)
        id.extended[1] = dnl_read_leaf(7, 1);
    for (int i = 0; last >= 4 && i < DNL_COUNT(id.caches); i++) {
        id.caches[i] = dnl_read_leaf(4, (uint32_t)i);
        if (!id.caches[i].eax)
            break;
    }
    if (!id.caches[0].eax && dnl_read_leaf(0x80000000, 0).eax >= 0x80000006) {
        id.amd_l1 = dnl_read_leaf(0x80000005, 0);
        id.amd_l2 = dnl_read_leaf(0x80000006, 0);
    }
    return id;
}

#endif

DNL_COLD static dnl_cpu dnl_detect_cpu(void)
{
#if DNL_X86_64
    dnl_cpuid id = dnl_read_cpuid();
    return dnl_cpu_from(&id);
#else
    return dnl_default_cpu();
#endif
}

/* Written once, because in a virtual machine each CPUID costs microseconds. After a first call of
 * dnl_host_cpu, a test may change it to force or hide features. */
static dnl_cpu dnl_host;

DNL_COLD static const dnl_cpu *dnl_host_cpu(void)
{
    enum { DNL_UNKNOWN, DNL_WRITING, DNL_KNOWN };
    static dnl_atomic state;
    if (dnl_atomic_load(&state) == DNL_KNOWN)
        return &dnl_host;

    /* Threads that arrive together all detect, so that none waits for longer than a copy. */
    dnl_cpu cpu = dnl_detect_cpu();
    if (dnl_atomic_replace(&state, DNL_UNKNOWN, DNL_WRITING)) {
        dnl_host = cpu;
        dnl_atomic_store(&state, DNL_KNOWN);
    }
    while (dnl_atomic_load(&state) != DNL_KNOWN)
        dnl_pause();
    return &dnl_host;
}

#if DNL_JIT

/* Linux makes a process ask before it uses the tiles. A grant raises the smallest signal stack that
 * the whole program may use, so call this only for an op that will run on them. */
DNL_MAYBE_UNUSED static bool dnl_request_amx(void)
{
    dnl_permission permission = dnl_host_cpu()->amx_permission;
    if (permission != DNL_ASK_SYSTEM)
        return permission == DNL_GRANTED;
#if DNL_LINUX
    const long request_permission = 0x1023; /* ARCH_REQ_XCOMP_PERM */
    return dnl_syscall(SYS_arch_prctl, request_permission, (long)DNL_TILE_DATA_STATE) == 0;
#else
    return true; /* XCR0 has already said so */
#endif
}

#endif

#endif
