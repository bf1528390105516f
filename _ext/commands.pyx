# cython: language_level=3, boundscheck=False, wraparound=False
"""Records, submits and waits for Vulkan commands without the GIL. Function pointers stand in for the headers."""

from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from libc.stdint cimport UINT64_MAX, int32_t, int64_t, uint32_t, uint64_t

FUNCTIONS = (
    "vkBeginCommandBuffer", "vkEndCommandBuffer", "vkCmdBindPipeline", "vkCmdPushConstants", "vkCmdDispatch",
    "vkCmdPipelineBarrier", "vkCmdCopyBuffer", "vkCmdFillBuffer", "vkCmdResetQueryPool", "vkCmdWriteTimestamp",
    "vkQueueSubmit", "vkGetFenceStatus", "vkWaitForFences",
    "vkResetFences", "vkFlushMappedMemoryRanges", "vkInvalidateMappedMemoryRanges",
)


cpdef enum Kind:
    DISPATCH  # pipeline, groups across, groups down, then the push constants
    BARRIER  # between dispatches
    FULL_BARRIER  # between any commands, and before the host reads
    COPY  # source buffer, target buffer, source offset, target offset, bytes
    CLEAR  # buffer, offset, bytes
    RESET_TIMESTAMPS  # query pool, count
    TIMESTAMP  # query pool, index


cdef enum:
    PUSH_SIZE = 128
    MOST_POLLS = 100000
    NOT_READY = 1
    SUBMIT_INFO = 4
    COMMAND_BUFFER_BEGIN_INFO = 42
    MEMORY_BARRIER = 46
    BIND_POINT_COMPUTE = 1
    SHADER_STAGE_COMPUTE = 0x20
    STAGE_COMPUTE = 0x800
    STAGE_TRANSFER = 0x1000
    STAGE_HOST = 0x4000
    ACCESS_SHADER_READ = 0x20
    ACCESS_SHADER_WRITE = 0x40
    ACCESS_TRANSFER_READ = 0x800
    ACCESS_TRANSFER_WRITE = 0x1000
    ACCESS_HOST_READ = 0x2000

PUSH_BYTES = PUSH_SIZE
COMMAND_WORDS = 4 + PUSH_SIZE // 8

ctypedef uint64_t Handle

cdef struct BeginInfo:
    uint32_t structure_type
    void *next
    uint32_t flags
    void *inheritance

cdef struct MemoryBarrier:
    uint32_t structure_type
    void *next
    uint32_t source_access
    uint32_t target_access

cdef struct SubmitInfo:
    uint32_t structure_type
    void *next
    uint32_t wait_count
    void *waits
    void *wait_stages
    uint32_t buffer_count
    const Handle *buffers
    uint32_t signal_count
    void *signals

cdef struct Functions:
    int32_t (*begin)(Handle, BeginInfo *) noexcept nogil
    int32_t (*end)(Handle) noexcept nogil
    void (*bind)(Handle, uint32_t, Handle) noexcept nogil
    void (*push)(Handle, Handle, uint32_t, uint32_t, uint32_t, const void *) noexcept nogil
    void (*dispatch)(Handle, uint32_t, uint32_t, uint32_t) noexcept nogil
    void (*barrier)(
        Handle, uint32_t, uint32_t, uint32_t, uint32_t, MemoryBarrier *, uint32_t, void *, uint32_t, void *
    ) noexcept nogil
    void (*copy)(Handle, Handle, Handle, uint32_t, const void *) noexcept nogil
    void (*fill)(Handle, Handle, uint64_t, uint64_t, uint32_t) noexcept nogil
    void (*reset_queries)(Handle, Handle, uint32_t, uint32_t) noexcept nogil
    void (*timestamp)(Handle, uint32_t, Handle, uint32_t) noexcept nogil
    int32_t (*submit)(Handle, uint32_t, SubmitInfo *, Handle) noexcept nogil
    int32_t (*fence_status)(Handle, Handle) noexcept nogil
    int32_t (*wait)(Handle, uint32_t, Handle *, uint32_t, uint64_t) noexcept nogil
    int32_t (*reset)(Handle, uint32_t, Handle *) noexcept nogil
    int32_t (*flush)(Handle, uint32_t, const void *) noexcept nogil
    int32_t (*invalidate)(Handle, uint32_t, const void *) noexcept nogil


cdef class Queue:
    """`functions` holds the addresses of `FUNCTIONS`. Any thread may submit."""

    cdef Handle device, queue, layout
    cdef Functions vk
    cdef PyThread_type_lock lock

    def __cinit__(self, Handle device, Handle queue, Handle layout, functions):
        self.device, self.queue, self.layout = device, queue, layout
        self.lock = PyThread_allocate_lock()
        for index in range(len(FUNCTIONS)):
            (<uint64_t *>&self.vk)[index] = functions[index]

    def __dealloc__(self):
        PyThread_free_lock(self.lock)

    def record(self, Handle buffer, const uint64_t[:, ::1] commands):
        """Fills a command buffer from rows that start with their `Kind`, and returns the VkResult."""
        cdef BeginInfo begin = BeginInfo(COMMAND_BUFFER_BEGIN_INFO, NULL, 0, NULL)
        cdef int32_t result
        cdef Py_ssize_t index
        with nogil:
            result = self.vk.begin(buffer, &begin)
            if result == 0:
                self.full_barrier(buffer)
                for index in range(commands.shape[0]):
                    self.append(buffer, &commands[index, 0])
                self.full_barrier(buffer)
                result = self.vk.end(buffer)
        return result

    cdef void append(self, Handle buffer, const uint64_t *command) noexcept nogil:
        cdef MemoryBarrier barrier
        if command[0] == DISPATCH:
            self.vk.bind(buffer, BIND_POINT_COMPUTE, command[1])
            self.vk.push(buffer, self.layout, SHADER_STAGE_COMPUTE, 0, PUSH_SIZE, command + 4)
            self.vk.dispatch(buffer, command[2], command[3], 1)
        elif command[0] == BARRIER:
            barrier = MemoryBarrier(MEMORY_BARRIER, NULL, ACCESS_SHADER_WRITE, ACCESS_SHADER_READ | ACCESS_SHADER_WRITE)
            self.vk.barrier(buffer, STAGE_COMPUTE, STAGE_COMPUTE, 0, 1, &barrier, 0, NULL, 0, NULL)
        elif command[0] == FULL_BARRIER:
            self.full_barrier(buffer)
        elif command[0] == COPY:
            self.vk.copy(buffer, command[1], command[2], 1, command + 3)
        elif command[0] == CLEAR:
            self.vk.fill(buffer, command[1], command[2], command[3], 0)
        elif command[0] == RESET_TIMESTAMPS:
            self.vk.reset_queries(buffer, command[1], 0, command[2])
        else:
            self.vk.timestamp(buffer, STAGE_COMPUTE, command[1], command[2])

    cdef void full_barrier(self, Handle buffer) noexcept nogil:
        cdef uint32_t stages = STAGE_COMPUTE | STAGE_TRANSFER
        cdef uint32_t writes = ACCESS_SHADER_WRITE | ACCESS_TRANSFER_WRITE
        cdef uint32_t reads = ACCESS_SHADER_READ | ACCESS_TRANSFER_READ | ACCESS_HOST_READ
        cdef MemoryBarrier barrier = MemoryBarrier(MEMORY_BARRIER, NULL, writes, reads | writes)
        self.vk.barrier(buffer, stages, stages | STAGE_HOST, 0, 1, &barrier, 0, NULL, 0, NULL)

    cdef int32_t run(self, const Handle *buffer, Handle fence, bint polls) noexcept nogil:
        cdef SubmitInfo submit = SubmitInfo(SUBMIT_INFO, NULL, 0, NULL, NULL, 1, buffer, 0, NULL)
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        cdef int32_t result = self.vk.submit(self.queue, 1, &submit, fence)
        PyThread_release_lock(self.lock)
        if result == 0 and polls:
            for _ in range(MOST_POLLS):
                if self.vk.fence_status(self.device, fence) != NOT_READY:
                    break
        return result or self.vk.wait(self.device, 1, &fence, 1, UINT64_MAX) or self.vk.reset(self.device, 1, &fence)


cdef class Submitter:
    """Submits the command buffers in `buffers` one after another, waiting for each. It can serve as a segment.

    `ranges` holds a VkMappedMemoryRange in each row, which is flushed before them and invalidated after.
    With `polls`, it keeps its core busy for a while before it sleeps, since waking takes as long as a short submit.
    """

    cdef Queue queue
    cdef Handle fence
    cdef public bint polls
    cdef public const uint64_t[::1] buffers
    cdef public const uint64_t[:, ::1] ranges

    def __cinit__(self, Queue queue, Handle fence):
        self.queue, self.fence = queue, fence

    @property
    def segment(self):
        """An entry point and its argument, valid while this object lives. The entry point returns a VkResult."""
        return <int64_t>&run_segment, <int64_t><void *>self

    def run(self):
        cdef int64_t result
        with nogil:
            result = self.run_all()
        return result

    cdef int64_t run_all(self) noexcept nogil:
        cdef uint32_t ranges = self.ranges.shape[0]
        cdef int32_t result = self.queue.vk.flush(self.queue.device, ranges, &self.ranges[0, 0]) if ranges else 0
        cdef Py_ssize_t index
        for index in range(self.buffers.shape[0]):
            result = result or self.queue.run(&self.buffers[index], self.fence, self.polls)
        return result or (self.queue.vk.invalidate(self.queue.device, ranges, &self.ranges[0, 0]) if ranges else 0)


cdef int64_t run_segment(int64_t submitter) noexcept nogil:
    return (<Submitter><void *>submitter).run_all()
