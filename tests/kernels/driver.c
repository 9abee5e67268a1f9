// Calls kernels through XLA's own header, on a pool of three threads.
//
// `handlers.h` lists them. Standard input has a handler's number, its table of sizes, its operands
// and its results' shapes, again and again. The results go to standard output.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "xla/ffi/api/c_api.h"
#include "handlers.h"

enum { MOST_BUFFERS = 32 };

int64_t jaxcnn_scratch_key;

static void *read_bytes(size_t count) {
  void *bytes = malloc(count + 1);
  if (fread(bytes, 1, count, stdin) != count) exit(2);
  return bytes;
}

static int64_t read_integer(void) { return *(int64_t *)read_bytes(sizeof(int64_t)); }

static int64_t read_buffers(void **buffers, int64_t *byte_counts) {
  int64_t count = read_integer();
  for (int64_t i = 0; i < count; i++) {
    XLA_FFI_Buffer *buffer = buffers[i] = calloc(1, sizeof *buffer);
    buffer->rank = read_integer();
    buffer->dims = read_bytes(buffer->rank * sizeof(int64_t));
    byte_counts[i] = read_integer();
    buffer->data = read_bytes(byte_counts[i]);
  }
  return count;
}

static XLA_FFI_Error *count_threads(XLA_FFI_ThreadPool_NumThreads_Args *args) {
  *args->num_threads = 3;
  return NULL;
}

static XLA_FFI_Error *schedule(XLA_FFI_ThreadPool_Schedule_Args *args) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, (void *(*)(void *))args->task, args->data)) exit(3);
  pthread_detach(thread);
  return NULL;
}

int main(void) {
  pthread_key_create((pthread_key_t *)&jaxcnn_scratch_key, free);
  XLA_FFI_Api api = {.XLA_FFI_ThreadPool_NumThreads = count_threads,
                     .XLA_FFI_ThreadPool_Schedule = schedule};
  for (int64_t number; fread(&number, sizeof number, 1, stdin);) {
    XLA_FFI_Array sizes = {.size = read_integer()};
    sizes.data = read_bytes(sizes.size * sizeof(int64_t));
    void *operands[MOST_BUFFERS], *results[MOST_BUFFERS], *attributes[] = {&sizes};
    int64_t byte_counts[MOST_BUFFERS];
    XLA_FFI_CallFrame frame = {.api = &api, .attrs = {.size = 1, .attrs = attributes}};
    frame.args = (XLA_FFI_Args){.size = read_buffers(operands, byte_counts), .args = operands};
    frame.rets = (XLA_FFI_Rets){.size = read_buffers(results, byte_counts), .rets = results};
    if (handlers[number](&frame)) return 4;
    for (int64_t i = 0; i < frame.rets.size; i++)
      fwrite(((XLA_FFI_Buffer *)results[i])->data, 1, byte_counts[i], stdout);
  }
  return 0;
}
