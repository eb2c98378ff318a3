/* Threads, and a way for one to sleep until another wakes it, on POSIX and on Windows. */
#ifndef DNL_PLATFORM_THREADS_H
#define DNL_PLATFORM_THREADS_H

#include "atomic.h"

#ifndef DNNL_LITE_NO_THREADS

#if defined(_WIN32)
#include <process.h>
#else
#include <pthread.h>
#include <sys/time.h>
#include <unistd.h>
#endif

typedef struct dnl_thread {
    void (*body)(void *argument);
    void *argument;
#if defined(_WIN32)
    void *handle;
#else
    pthread_t handle;
#endif
} dnl_thread;

/* A semaphore: each post lets one wait return, whichever comes first. */
#if defined(_WIN32)
typedef void *dnl_semaphore;
#else
typedef struct dnl_semaphore { /* macOS has no unnamed sem_t */
    pthread_mutex_t mutex;
    pthread_cond_t posted;
    int count;
} dnl_semaphore;
#endif

#if defined(_WIN32)

#define DNL_FOREVER 0xFFFFFFFF

static unsigned __stdcall dnl_thread_entry(void *self)
{
    dnl_thread *thread = (dnl_thread *)self;
    thread->body(thread->argument);
    return 0;
}

static bool dnl_thread_start(dnl_thread *thread)
{
    thread->handle = (void *)_beginthreadex(NULL, 0, dnl_thread_entry, thread, 0, NULL);
    return thread->handle != NULL;
}

static void dnl_thread_join(dnl_thread *thread)
{
    WaitForSingleObject(thread->handle, DNL_FOREVER);
    CloseHandle(thread->handle);
}

static bool dnl_semaphore_create(dnl_semaphore *semaphore)
{
    *semaphore = CreateSemaphoreW(NULL, 0, INT32_MAX, NULL);
    return *semaphore != NULL;
}

static void dnl_semaphore_destroy(dnl_semaphore *semaphore)
{
    CloseHandle(*semaphore);
}

static void dnl_semaphore_post(dnl_semaphore *semaphore)
{
    ReleaseSemaphore(*semaphore, 1, NULL);
}

static void dnl_semaphore_wait(dnl_semaphore *semaphore)
{
    WaitForSingleObject(*semaphore, DNL_FOREVER);
}

static int64_t dnl_process_id(void)
{
    return GetCurrentProcessId();
}

static uint64_t dnl_microseconds(void)
{
    int64_t ticks, per_second;
    QueryPerformanceCounter((union _LARGE_INTEGER *)&ticks);
    QueryPerformanceFrequency((union _LARGE_INTEGER *)&per_second);
    return (uint64_t)((double)ticks * 1e6 / (double)per_second);
}

#else

static void *dnl_thread_entry(void *self)
{
    dnl_thread *thread = (dnl_thread *)self;
    thread->body(thread->argument);
    return NULL;
}

static bool dnl_thread_start(dnl_thread *thread)
{
    return pthread_create(&thread->handle, NULL, dnl_thread_entry, thread) == 0;
}

static void dnl_thread_join(dnl_thread *thread)
{
    pthread_join(thread->handle, NULL);
}

static bool dnl_semaphore_create(dnl_semaphore *semaphore)
{
    semaphore->count = 0;
    if (pthread_mutex_init(&semaphore->mutex, NULL) != 0)
        return false;
    if (pthread_cond_init(&semaphore->posted, NULL) == 0)
        return true;
    pthread_mutex_destroy(&semaphore->mutex);
    return false;
}

static void dnl_semaphore_destroy(dnl_semaphore *semaphore)
{
    pthread_cond_destroy(&semaphore->posted);
    pthread_mutex_destroy(&semaphore->mutex);
}

static void dnl_semaphore_post(dnl_semaphore *semaphore)
{
    pthread_mutex_lock(&semaphore->mutex);
    semaphore->count++;
    pthread_mutex_unlock(&semaphore->mutex);
    pthread_cond_signal(&semaphore->posted);
}

static void dnl_semaphore_wait(dnl_semaphore *semaphore)
{
    pthread_mutex_lock(&semaphore->mutex);
    while (semaphore->count == 0)
        pthread_cond_wait(&semaphore->posted, &semaphore->mutex);
    semaphore->count--;
    pthread_mutex_unlock(&semaphore->mutex);
}

static int64_t dnl_process_id(void)
{
    return getpid();
}

/* Strict C hides the monotonic clock. This one may jump, which only cuts a spin short. */
static uint64_t dnl_microseconds(void)
{
    struct timeval now;
    gettimeofday(&now, NULL);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_usec;
}

#endif

/* The CPUs that this process may run on. */
DNL_COLD static int dnl_usable_cpus(void)
{
    int count = 0;
#if defined(_WIN32)
    dnl_ulong_ptr mask, system_mask;
    if (GetProcessAffinityMask(GetCurrentProcess(), &mask, &system_mask))
        for (; mask; mask &= mask - 1)
            count++;
    if (count == 0) /* the process spans processor groups */
        count = (int)GetActiveProcessorCount(0);
#else
#if DNL_LINUX
    unsigned long mask[8192 / 8 / sizeof(long)] = {0}; /* the most CPUs that Linux supports */
    if (dnl_syscall(SYS_sched_getaffinity, 0L, sizeof mask, mask) > 0)
        for (int i = 0; i < DNL_COUNT(mask); i++)
            for (; mask[i]; mask[i] &= mask[i] - 1)
                count++;
#endif
#if defined(_SC_NPROCESSORS_ONLN)
    if (count == 0)
        count = (int)sysconf(_SC_NPROCESSORS_ONLN);
#endif
#endif
    return count > 0 ? count : 1;
}

#endif

#endif
