"""What `torch.cuda`, `torch.npu` and `torch.musa` have in common."""

import contextlib
import types

import torch

from stand_in import counts, graphs, shim


def fill(module, name, properties):
    """Give a module the functions for one device of type `name`."""
    state, place = shim.state, torch.device(name, 0)
    properties = types.SimpleNamespace(total_memory=state.memory_limit, **properties)
    generator = torch.Generator(place)
    generator.seed()
    watching = counts.watching()
    watch = watching.__enter__()

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0, **identity):
            return super().__new__(cls, **identity or {"device": place})

    setattr(Stream, f"{name}_stream", property(lambda self: self.stream_id))

    class Event(torch.Event):
        def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
            return super().__new__(cls, place, enable_timing=enable_timing)

    def stream_of(number):
        kind = torch.accelerator.current_stream().device_type
        return Stream(stream_id=number, device_index=0, device_type=kind)

    def set_device(device):
        if not isinstance(device, int | None):
            device = torch.device(device).index
        if device is not None and device > 0:
            raise RuntimeError("invalid device ordinal")

    class device(contextlib.nullcontext):
        def __init__(self, device):
            super().__init__(set_device(device))

    def constant(value):
        return lambda *args, **kwargs: value

    def reset_peak(device=None):
        watch.peak = watch.alive

    vars(module).update(
        _watching=watching,
        _lazy_init=constant(None),
        _lazy_call=lambda function, **kwargs: function(),
        _initialized=True,
        _is_in_bad_fork=constant(False),
        _exchange_device=constant(0),
        _maybe_exchange_device=constant(0),
        _sleep=constant(None),
        init=constant(None),
        is_available=constant(True),
        is_initialized=constant(True),
        is_bf16_supported=constant(True),
        device_count=constant(1),
        current_device=lambda: 0,
        set_device=set_device,
        device=device,
        get_device_properties=constant(properties),
        get_device_name=constant(properties.name),
        get_device_capability=constant((properties.major, properties.minor)),
        get_amp_supported_dtype=constant([torch.float16, torch.bfloat16]),
        # Random numbers
        default_generators=(generator,),
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        seed=generator.seed,
        seed_all=generator.seed,
        initial_seed=generator.initial_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda new_state, device=None: generator.set_state(new_state),
        get_rng_state_all=lambda: [generator.get_state()],
        set_rng_state_all=lambda new_states: generator.set_state(*new_states),
        _get_rng_state_offset=lambda device=None: generator.get_offset(),
        _set_rng_state_offset=lambda offset, device=None: generator.set_offset(offset),
        # Streams and graphs
        Stream=Stream,
        Event=Event,
        stream=lambda stream: stream or contextlib.nullcontext(),
        set_stream=torch.accelerator.set_stream,
        current_stream=lambda device=None: stream_of(torch.accelerator.current_stream().stream_id),
        default_stream=lambda device=None: stream_of(0),
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        is_current_stream_capturing=lambda: bool(state.capturing),
        graph=graphs.capturing,
        graph_pool_handle=constant((0, 0)),
        **{f"{name.upper()}Graph": graphs.Graph},
        # Memory
        empty_cache=constant(None),
        memory_allocated=lambda device=None: state.allocated,
        memory_reserved=lambda device=None: state.allocated,
        max_memory_allocated=lambda device=None: watch.peak,
        reset_peak_memory_stats=reset_peak,
        mem_get_info=lambda device=None: (state.memory_limit - state.allocated, state.memory_limit),
        OutOfMemoryError=torch.OutOfMemoryError,
    )
