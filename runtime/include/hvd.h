/* The hvdrun collective runtime.
 *
 * Operations match across the ranks of a process set by name, in any order. Every function may be
 * called from any thread, and none exits the process. Each struct starts with its own size, so a
 * program built against this header runs on later releases: start from the HVD_*_INIT macros.
 */
#ifndef HVD_H_
#define HVD_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define HVD_API __attribute__((visibility("default")))

typedef enum hvd_status {
  HVD_OK = 0,
  HVD_PENDING = 1,          /* Not an error: the operation has not finished. */
  HVD_INVALID_ARGUMENT = 2, /* Nothing was submitted. */
  HVD_NOT_INITIALIZED = 3,
  HVD_MISMATCH = 4,     /* Ranks disagree. All get this. Not fatal, but see HVD_FLAG_ORDERED. */
  HVD_ABORTED = 5,      /* A peer died or left, or the job stalled. Shut down, then init again. */
  HVD_INTERRUPTED = 6,  /* hvd_init_options.interrupted asked to stop. */
  HVD_SYSTEM_ERROR = 7, /* The operating system, CUDA or NCCL failed. Treat it as HVD_ABORTED. */
  HVD_DISMISSED = 8     /* From hvd_init: an elastic job goes on without this process. Exit. */
} hvd_status;

/* Describes the calling thread's latest error. Valid until its next call that fails. */
HVD_API const char* hvd_last_error(void);

/* The release of hvdrun, such as "0.2.0". */
HVD_API const char* hvd_version(void);

/* ---- Joining and leaving the job ---- */

typedef struct hvd_init_options {
  size_t struct_size;
  /* Polled about ten times a second on a thread that waits for other ranks in hvd_init,
   * hvd_add_process_set, hvd_remove_process_set or, after HVD_FLAG_ORDERED, hvd_shutdown. Non-zero
   * ends that wait. May be NULL. */
  int (*interrupted)(void* context);
  void* context;
  /* Lets the caller say who the ranks are, as with an MPI communicator. It must copy each rank's
   * `bytes` at `mine` into `all`, in rank order, and return 0. It is called only within hvd_init,
   * and not under hvdrun, whose own ranks win. May be NULL. */
  int (*allgather)(void* context, const void* mine, size_t bytes, void* all);
  int32_t rank, size; /* Read with `allgather` only. */
  /* Says that a failure has spoilt results for which hvd_wait_on_stream has returned HVD_OK. It is
   * called at most once, on a thread of the runtime, before the waiting streams are let go. It must
   * neither block nor call the runtime. May be NULL. */
  void (*results_lost)(void* context, hvd_status status, const char* reason);
  /* Read by hvd_comm_init only. Non-zero turns off the stall warning and shutdown, for a caller
   * that can tell a hang from a call that is in flight beside other work. */
  int32_t caller_watches_for_stalls;
} hvd_init_options;

#define HVD_INIT_OPTIONS_INIT {sizeof(hvd_init_options), NULL, NULL, NULL, 0, 1, NULL, 0}

/* Returns when every rank has called it. The ranks are those of hvdrun, mpirun or srun; without a
 * launcher the job has one. Does nothing when already initialised. `options` may be NULL. */
HVD_API hvd_status hvd_init(const hvd_init_options* options);

/* Fails this rank's unfinished operations, after which their buffers are no longer touched. Other
 * ranks finish what this rank has finished; their other operations with it fail. */
HVD_API hvd_status hvd_shutdown(void);

HVD_API int hvd_is_initialized(void);

typedef struct hvd_topology {
  size_t struct_size;
  int32_t rank, size;
  int32_t local_rank, local_size; /* Among the ranks of this host. */
  int32_t cross_rank, cross_size; /* Among the ranks that have this local rank. */
  int32_t is_homogeneous;         /* Whether all hosts have as many ranks. */
} hvd_topology;

#define HVD_TOPOLOGY_INIT {sizeof(hvd_topology), 0, 0, 0, 0, 0, 0, 0}

/* Also works in a child forked after hvd_init, where operations do not. */
HVD_API hvd_status hvd_get_topology(hvd_topology* topology);

/* ---- Elastic jobs ----
 *
 * Each hvd_init joins a new generation of ranks. The program keeps copies of its state, called
 * commits, and numbers them upward from 1 through the whole job. When an operation gives
 * HVD_ABORTED, it calls hvd_prepare_to_rejoin, goes back to its last commit, shuts down and
 * initialises again. It does the same, but for going back, once the ranks agree that one of them
 * has seen `changes`. */

#define HVD_RANKS_REMOVED 1u
#define HVD_RANKS_ADDED 2u

typedef struct hvd_membership {
  size_t struct_size;
  uint64_t generation;
  uint64_t commit;     /* The newest that any rank brought to this generation. Rank 0 has it. */
  int32_t is_elastic;  /* Whether hvdrun runs this as an elastic job. */
  int32_t synchronise; /* Whether ranks must take rank 0's state. The same on all of them. */
  uint32_t changes;    /* What the launcher waits to do. Ranks learn it at different moments. */
} hvd_membership;

#define HVD_MEMBERSHIP_INIT {sizeof(hvd_membership), 0, 0, 0, 0, 0}

HVD_API hvd_status hvd_get_membership(hvd_membership* membership);

/* Says what this process brings to its next hvd_init: its newest commit, or 0 for none, and whether
 * it stopped in step with the other ranks, so that its state still equals theirs. Call it before
 * any slow work: after a stall shutdown, a rank that stays silent is taken for the one that hung.
 */
HVD_API hvd_status hvd_prepare_to_rejoin(uint64_t commit, int intact);

/* Ends an elastic job for an error that any generation would repeat. Does nothing in other jobs. */
HVD_API hvd_status hvd_fail_job(const char* reason);

/* An operation that is about to be submitted. An interceptor lets a new rank catch up: it records
 * results on the first ranks, and replays them on one that makes the same calls later. */
typedef struct hvd_interception {
  size_t struct_size;
  const char* name;    /* With its kind in front, and without the number of an unnamed one. */
  int32_t process_set; /* In another than the global set, an operation can only be refused. */
  /* Equal for operations that could match. It holds for one release of hvdrun. */
  const char* signature;
  size_t signature_bytes;
  /* Of all outputs, end to end. -1 unless it is an allreduce, a broadcast or a barrier. */
  int64_t result_bytes;
  /* The interceptor may set one of these. The first two are host memory, and need result_bytes. */
  const void* replay; /* The operation ends at once, with this result. */
  void* record;       /* The first successful wait copies the result here, and then a byte 1. */
  const char* error;  /* The text for a refusal. */
} hvd_interception;

/* Runs on the submitting thread, and may wait. Its own operations are not intercepted. It refuses
 * the operation with HVD_MISMATCH or HVD_ABORTED. */
typedef hvd_status (*hvd_interceptor)(void* context, hvd_interception* operation);

/* Holds for the whole process, until it is called with NULL. */
HVD_API hvd_status hvd_set_interceptor(hvd_interceptor interceptor, void* context);

/* ---- Process sets ---- */

#define HVD_GLOBAL_SET 0

/* Every rank of the job, member or not, makes these calls in the same order. Ids count from 1, and
 * freed ones are reused oldest first. A rank's place in a set follows its rank in the job. */
HVD_API hvd_status hvd_add_process_set(const int32_t* ranks, size_t count, int32_t* id);
HVD_API hvd_status hvd_remove_process_set(int32_t id);

/* These two only look, and give HVD_INVALID_ARGUMENT if there is no such set. `place` is the
 * caller's among the `size` members, or -1. `ranks` are in ascending order. */
HVD_API hvd_status hvd_get_process_set(int32_t id, int32_t* size, int32_t* place);
HVD_API hvd_status hvd_find_process_set(const int32_t* ranks, size_t count, int32_t* id);

/* ---- Communicators ----
 *
 * A communicator is a group of processes that needs no hvd_init and no launcher, and a process may
 * have any number. Its collectives match by their order, and take no names. If ranks make different
 * calls, all get HVD_MISMATCH for that call. It works on the CPU only, and cannot be joined. */

typedef struct hvd_comm hvd_comm;

/* Makes a root communicator. Of `options`, `allgather`, `rank` and `size` are required, and
 * `interrupted` is also polled in hvd_comm_create. `name` is for messages, and equal on all ranks.
 */
HVD_API hvd_status hvd_comm_init(const hvd_init_options* options, const char* name,
                                 hvd_comm** comm);

/* Makes a communicator of some of the root's ranks. Only those call it, and any two make their
 * shared calls in one order. It waits for them unless these ranks have had a communicator before:
 * all with the same ranks share their memory, connections and thread. Here and in hvd_options,
 * ranks are always the root's, and a member's place follows its rank. `name` must be equal on all
 * members, and must never have been used with these ranks. */
HVD_API hvd_status hvd_comm_create(hvd_comm* parent, const int32_t* ranks, size_t count,
                                   const char* name, hvd_comm** comm);

/* Fails the unfinished and later operations of the root and all its communicators, on every rank.
 */
HVD_API hvd_status hvd_comm_abort(hvd_comm* comm, const char* reason);

/* Freeing a root is its hvd_shutdown, after which its other communicators can only be freed.
 * Freeing any other leaves its operations running. */
HVD_API void hvd_comm_free(hvd_comm* comm);

/* ---- Submitting operations ---- */

typedef enum hvd_dtype {
  HVD_BOOL = 0, /* One byte, 0 or 1. */
  HVD_INT8 = 1,
  HVD_UINT8 = 2,
  HVD_INT16 = 3,
  HVD_UINT16 = 4,
  HVD_INT32 = 5,
  HVD_UINT32 = 6,
  HVD_INT64 = 7,
  HVD_UINT64 = 8,
  HVD_FLOAT16 = 9,
  HVD_BFLOAT16 = 10,
  HVD_FLOAT32 = 11,
  HVD_FLOAT64 = 12,
  HVD_COMPLEX64 = 13,
  HVD_COMPLEX128 = 14
} hvd_dtype;

/* Integer sums wrap; integer averages are exact and truncate toward zero. For bool, Sum and Max
 * are "or", Product and Min are "and". Adasum takes real floating types only, and the bitwise
 * reductions take integers and bool. */
typedef enum hvd_reduce_op {
  HVD_AVERAGE = 0,
  HVD_SUM = 1,
  HVD_ADASUM = 2,
  HVD_MIN = 3,
  HVD_MAX = 4,
  HVD_PRODUCT = 5,
  HVD_BITWISE_AND = 6,
  HVD_BITWISE_OR = 7,
  HVD_BITWISE_XOR = 8
} hvd_reduce_op;

/* A contiguous, row-major tensor. The struct and `shape` are read during the call; the two buffers
 * belong to the runtime until the operation ends. A group may have one tensor twice. Otherwise an
 * output may overlap no other tensor, of the group or of an operation that no wait has seen end. */
typedef struct hvd_tensor {
  size_t struct_size;
  const void* input;
  void* output;
  /* Only for allgather, gather and alltoall, whose result's size is not known in advance: the room
   * at `output`. A result that does not fit goes to the runtime's memory; see hvd_get_result. */
  size_t output_capacity;
  const int64_t* shape;
  int32_t ndim;
  int32_t dtype; /* hvd_dtype */
} hvd_tensor;

#define HVD_TENSOR_INIT {sizeof(hvd_tensor), NULL, NULL, 0, NULL, 0, HVD_FLOAT32}

#define HVD_CPU (-1)
#define HVD_ANY_RANK (-1)

/* The caller will wait for the operation at once, so no other thread is woken for it. */
#define HVD_FLAG_WAIT_FOLLOWS 1u
/* Names the operation "grouped_<kind>.<name>" instead of "<kind>.<name>". */
#define HVD_FLAG_GROUPED 2u
/* No member will wait for a later GPU operation before it has submitted this one, as is true if
 * all wait for it at once. When a loop repeats its order, a GPU operation with this flag is then
 * launched before the ranks have agreed on it, and hvd_wait_on_stream does not wait for them. If
 * they turn out to disagree, every rank gets HVD_MISMATCH until it shuts down. */
#define HVD_FLAG_ORDERED 4u

typedef struct hvd_options {
  size_t struct_size;
  /* NULL or "" numbers the operation among the unnamed ones of its kind and process set, so all
   * ranks must submit those in one order. A name can be in flight once on a rank. */
  const char* name;
  int32_t process_set;
  int32_t device; /* HVD_CPU, or the CUDA ordinal of all the buffers. */
  /* The CUstream that produces the inputs. Here and below NULL is the legacy default stream, also
   * in a program built for per-thread default streams, which must pass cudaStreamPerThread. */
  void* stream;
  uint32_t flags;
  int32_t reduce_op;     /* hvd_reduce_op. Only allreduce takes Adasum. */
  double prescale;       /* The result is postscale * reduce(prescale * input). */
  double postscale;      /* With integers each multiplication truncates toward zero. */
  int32_t root_rank;     /* A rank of the job, also within a process set. */
  int32_t split_count;   /* For alltoall: the length of `splits`, which is the set's size. */
  const int64_t* splits; /* Rows for each member. NULL divides the rows equally. */
  /* For allgather, gather and alltoall on a GPU: provides the memory for result `index` if that
   * does not fit `output`. Work on `stream` may still be using it. It is called on any thread,
   * before a wait for the operation returns, and must not call the runtime. Returning NULL fails
   * the job. If this is NULL, the runtime provides the memory. */
  void* (*allocate)(void* context, size_t index, int64_t rows, size_t bytes);
  void* allocate_context;
  hvd_comm* comm; /* Unless it is NULL, it replaces `process_set` and `name`. */
  int32_t peer;   /* For send and receive: a rank, as `root_rank` is. */
  int64_t tag;    /* For send and receive. */
  /* Called once when an operation that was submitted has ended, well or not, perhaps before the
   * submitting call returns. It runs on any thread, and must neither block nor call the runtime.
   * May be NULL. */
  void (*on_end)(void* context);
  void* on_end_context;
} hvd_options;

#define HVD_OPTIONS_INIT \
  {sizeof(hvd_options),  \
   NULL,                 \
   HVD_GLOBAL_SET,       \
   HVD_CPU,              \
   NULL,                 \
   0,                    \
   HVD_AVERAGE,          \
   1.0,                  \
   1.0,                  \
   0,                    \
   0,                    \
   NULL,                 \
   NULL,                 \
   NULL,                 \
   NULL,                 \
   HVD_ANY_RANK,         \
   0,                    \
   NULL,                 \
   NULL}

/* An operation in flight, or its outcome. It stays valid until hvd_release, even after shutdown. */
typedef struct hvd_op hvd_op;

/* Each of these submits `count` tensors as one operation, which ends as a whole. `options` may be
 * NULL. If `op` is NULL the call waits for the end; otherwise it returns at once. */

/* `output` has the input's shape, and may be `input`. */
HVD_API hvd_status hvd_allreduce(const hvd_tensor* tensors, size_t count,
                                 const hvd_options* options, hvd_op** op);
/* `output` has the input's shape, and may be `input`. Only the root's `input` is read. */
HVD_API hvd_status hvd_broadcast(const hvd_tensor* tensors, size_t count,
                                 const hvd_options* options, hvd_op** op);
/* Concatenates on dimension 0, which may differ between ranks. If all have one row, `input` may be
 * this rank's part of `output`. */
HVD_API hvd_status hvd_allgather(const hvd_tensor* tensors, size_t count,
                                 const hvd_options* options, hvd_op** op);
/* Of d rows, member r of N gets d / N, and one more if r < d % N. `output` holds only those. */
HVD_API hvd_status hvd_reducescatter(const hvd_tensor* tensors, size_t count,
                                     const hvd_options* options, hvd_op** op);
/* Sends consecutive blocks of rows to the members in turn, and concatenates what arrives. */
HVD_API hvd_status hvd_alltoall(const hvd_tensor* tensor, const hvd_options* options, hvd_op** op);
/* These three are allreduce, allgather and its inverse with a result, or an input, on the root
 * only. Other ranks may give NULL for that buffer. In scatter every rank gives the shape of its
 * `output`, and the root's `input` holds one such tensor for each member. */
HVD_API hvd_status hvd_reduce(const hvd_tensor* tensors, size_t count, const hvd_options* options,
                              hvd_op** op);
HVD_API hvd_status hvd_gather(const hvd_tensor* tensor, const hvd_options* options, hvd_op** op);
HVD_API hvd_status hvd_scatter(const hvd_tensor* tensor, const hvd_options* options, hvd_op** op);
/* Only the two ranks take part, which may be one. A receive takes the oldest message that `peer`,
 * or with HVD_ANY_RANK any member, has sent with that tag in that set or communicator. If the dtype
 * or the number of elements differs, the message is dropped and the receive gets HVD_MISMATCH. A
 * send reads `input`, and may end before its receive has begun, or only afterwards. */
HVD_API hvd_status hvd_send(const hvd_tensor* tensor, const hvd_options* options, hvd_op** op);
HVD_API hvd_status hvd_receive(const hvd_tensor* tensor, const hvd_options* options, hvd_op** op);
HVD_API hvd_status hvd_barrier(const hvd_options* options, hvd_op** op);
/* Ends when all ranks have joined. Meanwhile the caller takes part in the global set's allreduces
 * with the neutral element (zero for Sum and Average), made on `options->device`. */
HVD_API hvd_status hvd_join(const hvd_options* options, hvd_op** op);

/* ---- Finishing operations ---- */

#define HVD_FOREVER (-1.0)

/* Waits until the result is in place, and returns the operation's outcome or HVD_PENDING. A timeout
 * of 0 only looks. Otherwise the caller helps to run operations, and finishes a transfer that all
 * ranks have begun even if that overruns the timeout. */
HVD_API hvd_status hvd_wait(hvd_op* op, double timeout_seconds);

/* For GPU operations: waits only until the work is queued on the device, then makes `stream` wait
 * for it. After HVD_OK, work queued on `stream` may read the result and reuse the buffers. For CPU
 * operations it is hvd_wait. */
HVD_API hvd_status hvd_wait_on_stream(hvd_op* op, void* stream, double timeout_seconds);

/* Waits until all operations for which hvd_wait_on_stream has returned HVD_OK have ended. Returns
 * HVD_PENDING, HVD_OK if their results are sound, or the error that spoilt one. Call it before
 * saving them. Other ranks need not call it.
 *
 * A process whose results were spoilt exits with 1 in place of 0, unless it has initialised again.
 */
HVD_API hvd_status hvd_check_results(double timeout_seconds);

/* Ends a send or a receive with HVD_INTERRUPTED if none of its bytes have moved, and then returns
 * HVD_OK. Otherwise, and for any collective, it does nothing and returns HVD_PENDING. */
HVD_API hvd_status hvd_cancel(hvd_op* op);

typedef struct hvd_result {
  size_t struct_size;
  void* data; /* The tensor's `output`, or the runtime's memory until hvd_release. */
  size_t bytes;
  int64_t rows;                   /* Dimension 0, or 1 for a scalar. */
  const int64_t* received_splits; /* For alltoall: the rows from each member. */
  int32_t split_count;
  int32_t last_joined_rank; /* For join. */
  int32_t source_rank;      /* For receive. */
} hvd_result;

#define HVD_RESULT_INIT {sizeof(hvd_result), NULL, 0, 0, NULL, 0, 0, 0}

/* After a successful wait: describes the result of tensor `index`, which is 0 for join. */
HVD_API hvd_status hvd_get_result(hvd_op* op, size_t index, hvd_result* result);

/* After a successful wait: copies that result to `destination` on the operation's device. On a GPU
 * the copy is queued on `stream`, and the operation may be released straight away. */
HVD_API hvd_status hvd_copy_result(hvd_op* op, size_t index, void* destination, void* stream);

/* Frees the handle. An unfinished operation goes on, and goes on using its buffers. */
HVD_API void hvd_release(hvd_op* op);

/* ---- Shared memory ----
 *
 * Memory that the other ranks of a host can map, for buffers that are reduced again and again. An
 * allreduce in place on any part of it needs no copies, if every member's tensor lies in such
 * memory. Otherwise it runs as on any other memory, and the result is the same.
 *
 * Neither call involves other ranks or needs hvd_init, and hvd_shutdown leaves the memory alone. A
 * block takes a file descriptor, but no room in /dev/shm. After HVD_ABORTED in the middle of its
 * reduction it is still valid, but no longer saves copies. A forked child's writes stay its own. */

/* The memory is zeroed, and starts on a page. */
HVD_API hvd_status hvd_alloc_shared(size_t bytes, void** memory);
/* `memory` is what hvd_alloc_shared gave, or NULL. */
HVD_API hvd_status hvd_free_shared(void* memory);

/* ---- GPU support ---- */

/* These load the library as a GPU operation would, and need no hvd_init. They return its version as
 * cuDriverGetVersion and ncclGetVersion do, or 0 if it cannot be used. `description`, unless NULL,
 * receives a line that says what was found or why nothing was, valid until the thread's next call
 * of either function. */

/* Initialises the driver, after which forked children cannot use CUDA. Without a GPU it gives 0. */
HVD_API int32_t hvd_find_cuda(const char** description);
HVD_API int32_t hvd_find_nccl(const char** description);

/* ---- Timeline ---- */

/* Rank 0 writes a Chrome trace of its operations; on other ranks these do nothing. */
HVD_API hvd_status hvd_start_timeline(const char* path, int mark_cycles);
HVD_API hvd_status hvd_stop_timeline(void);

#ifdef __cplusplus
}
#endif

#endif /* HVD_H_ */
