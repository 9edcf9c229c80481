/* Locks, sleep and threads, from the operating system. */
#pragma once

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#undef BOOL /* Windows has a type of this name */
#include <windows.h>
/* Without a frame, longjmp restores the registers and does not unwind the stack. */
#ifdef __MINGW32__
#undef setjmp
#define setjmp(buffer) _setjmp(buffer, 0)
#endif
#define EXPORT __declspec(dllexport)
typedef SRWLOCK mutex;
typedef CONDITION_VARIABLE alarm_bell;
#define NEW_MUTEX SRWLOCK_INIT
#define NEW_BELL CONDITION_VARIABLE_INIT
#define lock AcquireSRWLockExclusive
#define unlock ReleaseSRWLockExclusive
#define sleep_on(bell, held) SleepConditionVariableSRW(bell, held, INFINITE, 0)
#define ring WakeAllConditionVariable
#define give_way SwitchToThread
#else
#include <pthread.h>
#include <sched.h>
#define EXPORT __attribute__((visibility("default")))
typedef pthread_mutex_t mutex;
typedef pthread_cond_t alarm_bell;
#define NEW_MUTEX PTHREAD_MUTEX_INITIALIZER
#define NEW_BELL PTHREAD_COND_INITIALIZER
#define lock pthread_mutex_lock
#define unlock pthread_mutex_unlock
#define sleep_on pthread_cond_wait
#define ring pthread_cond_broadcast
#define give_way sched_yield
#endif
