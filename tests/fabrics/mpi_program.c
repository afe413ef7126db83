/* The MPI side of a program that also uses ccl-rs. Tests load one build of it for each MPI. */
#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>

static pthread_t main_thread;
static atomic_int calls[2];
static MPI_Request listening;
static int heard;

static int rank(void) {
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    return rank;
}

/* Starts MPI, and leaves a receive posted that would take any stray message of MPI_COMM_WORLD. */
int program_start(int any_thread) {
    int provided;
    main_thread = pthread_self();
    MPI_Init_thread(0, 0, any_thread ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED, &provided);
    MPI_Irecv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &listening);
    return rank();
}

/* Gives that receive this value, ends MPI, and returns what the receive got. */
int program_finish(int value) {
    MPI_Send(&value, 1, MPI_INT, rank(), 0, MPI_COMM_WORLD);
    MPI_Wait(&listening, MPI_STATUS_IGNORE);
    MPI_Finalize();
    return heard;
}

int program_sum(int value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    return value;
}

/* The Fortran handle of all ranks but this one, in reverse order. */
int program_without(int left_out) {
    MPI_Comm others;
    MPI_Comm_split(MPI_COMM_WORLD, rank() == left_out ? MPI_UNDEFINED : 0, -rank(), &others);
    return MPI_Comm_c2f(others);
}

/* How many of the calls below came from the main thread, or from others. */
int program_calls(int from_main) { return calls[from_main]; }

static void count_call(void) { calls[pthread_equal(pthread_self(), main_thread) != 0]++; }
#define COUNTED(call) (count_call(), call)

int MPI_Is_thread_main(int *flag) { return COUNTED(PMPI_Is_thread_main(flag)); }

int MPI_Testsome(int count, MPI_Request requests[], int *done, int indices[], MPI_Status statuses[]) {
    return COUNTED(PMPI_Testsome(count, requests, done, indices, statuses));
}

int MPI_Isend(const void *data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm, MPI_Request *request) {
    return COUNTED(PMPI_Isend(data, count, type, to, tag, comm, request));
}
