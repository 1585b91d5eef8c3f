"""A Vulkan queue that records commands and submits them in batches."""

from collections import deque
from time import perf_counter
from typing import NamedTuple

from .vulkan_driver import NULL, CData, check, create, ffi, lib, new

SUBMISSIONS = 8  # in flight at most
LONGEST_BATCH = 64  # commands
LONGEST_DELAY = 1e-3  # seconds since the last submission, after which a call does not wait for company
FOREVER = 2**64 - 1

COMPUTE = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
ANY_WORK = COMPUTE | lib.VK_PIPELINE_STAGE_TRANSFER_BIT
SHADER_ACCESS = lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_SHADER_WRITE_BIT
ANY_ACCESS = SHADER_ACCESS | lib.VK_ACCESS_TRANSFER_READ_BIT | lib.VK_ACCESS_TRANSFER_WRITE_BIT


def _barrier(source: int, writes: int, destination: int, accesses: int) -> tuple[object, ...]:
    """The arguments of `vkCmdPipelineBarrier` that follow the command buffer."""
    memory = new("MemoryBarrier", srcAccessMask=writes, dstAccessMask=accesses)
    return source, destination, 0, 1, memory, 0, NULL, 0, NULL


# A dispatch follows the first of these. A transfer, which is rarer, stands between two of the second.
AFTER_DISPATCHES = _barrier(COMPUTE, lib.VK_ACCESS_SHADER_WRITE_BIT, COMPUTE, SHADER_ACCESS)
AROUND_TRANSFER = _barrier(
    ANY_WORK,
    lib.VK_ACCESS_SHADER_WRITE_BIT | lib.VK_ACCESS_TRANSFER_WRITE_BIT,
    ANY_WORK,
    ANY_ACCESS,
)
BEFORE_HOST_READ = _barrier(
    lib.VK_PIPELINE_STAGE_TRANSFER_BIT,
    lib.VK_ACCESS_TRANSFER_WRITE_BIT,
    lib.VK_PIPELINE_STAGE_HOST_BIT,
    lib.VK_ACCESS_HOST_READ_BIT,
)


class Submission(NamedTuple):
    pool: CData
    commands: CData
    fence: CData  # an array of one
    info: CData


class Queue:
    """A submission costs more than a call should, so calls that come quickly share one.

    The first call after a wait or a pause is submitted at once, and each batch may then be twice as long as the last,
    which keeps the device busy from the start.
    """

    def __init__(self, device: CData, family: int) -> None:
        self.device, self.family = device, family
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, family, 0, queue)
        self.handle = queue[0]
        self.begin_info = new("CommandBufferBeginInfo", flags=lib.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
        self.idle: list[Submission] = []
        self.ended: deque[Submission] = deque()  # one that the driver had no memory for is intact, and is tried again
        self.flying: deque[Submission] = deque()
        self.open: Submission | None = None
        self.recorded, self.limit, self.deadline = 0, 1, 0.0

    def commands(self) -> CData:
        """The command buffer that is being recorded."""
        if self.open is None:
            while len(self.flying) >= SUBMISSIONS:
                self._retire()
            submission = self.idle.pop() if self.idle else self._submission()
            check(lib.vkBeginCommandBuffer(submission.commands, self.begin_info), "record commands")
            self.open = submission
        return self.open.commands

    def recorded_more(self, count: int) -> None:
        """Notes the end of `count` commands, and submits if it is time to."""
        self.recorded += count
        if self.recorded >= self.limit:
            self.limit = min(2 * self.limit, LONGEST_BATCH)
            self.submit()
        elif perf_counter() > self.deadline:
            self.limit = 2
            self.submit()

    def hold(self) -> None:
        """Submits as late as is reasonable, until the next wait, so that the device never waits for the host."""
        self.limit, self.deadline = 16 * LONGEST_BATCH, float("inf")

    def submit(self) -> None:
        if (submission := self.open) is not None:
            self.open, self.recorded = None, 0
            check(lib.vkEndCommandBuffer(submission.commands), "record commands")
            self.ended.append(submission)
        while self.ended:
            check(lib.vkQueueSubmit(self.handle, 1, self.ended[0].info, self.ended[0].fence[0]), "submit commands")
            self.flying.append(self.ended.popleft())
            self.deadline = perf_counter() + LONGEST_DELAY

    def wait(self) -> None:
        self.submit()
        self.limit = 1
        while self.flying:
            self._retire()

    def _retire(self) -> None:
        check(lib.vkWaitForFences(self.device, 1, self.flying[0].fence, True, FOREVER), "finish its work")
        submission = self.flying.popleft()
        check(lib.vkResetFences(self.device, 1, submission.fence), "reset a fence")
        check(lib.vkResetCommandPool(self.device, submission.pool, 0), "reset a command pool")
        self.idle.append(submission)

    def _submission(self) -> Submission:
        pool = create(self.device, "CommandPool", queueFamilyIndex=self.family)
        commands = ffi.new("VkCommandBuffer*")
        info = new("CommandBufferAllocateInfo", commandPool=pool, commandBufferCount=1)
        check(lib.vkAllocateCommandBuffers(self.device, info, commands), "allocate a command buffer")
        fence = ffi.new("VkFence[]", [create(self.device, "Fence")])
        return Submission(pool, commands[0], fence, new("SubmitInfo", commandBufferCount=1, pCommandBuffers=commands))
