//! Captured graphs, and the events that time them.
#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys;
use tilehone_core::{Race, Replay, Result, Stream};

use super::Context;
use super::context::{call, handle};

/// A stream that can be captured, which starts after the default stream's work.
struct CaptureStream(&'static Context, Stream);

impl CaptureStream {
    /// # Safety
    /// As for [`Stream::from_handle`], and the stream must not be used once this is dropped.
    unsafe fn new(context: &'static Context) -> Result<Self> {
        context.synchronize(Stream::DEFAULT)?;
        // SAFETY: the caller vouches for the stream's use.
        Ok(Self(context, unsafe { context.new_stream() }?))
    }
}

impl Drop for CaptureStream {
    fn drop(&mut self) {
        let _current = self.0.enter();
        // SAFETY: the stream is ours, and the driver lets its work finish.
        unsafe { sys::cuStreamDestroy_v2(handle(self.1)) };
    }
}

impl Context {
    /// # Safety
    /// As for [`Harness::race`](tilehone_core::Harness::race).
    pub unsafe fn race(
        &'static self,
        race: Race,
        enqueue: &mut dyn FnMut(usize, Stream) -> Result<()>,
    ) -> Result<Vec<Vec<f64>>> {
        // SAFETY: the caller keeps the stream no longer than this call, which waits for all work on it.
        let owner = unsafe { CaptureStream::new(self) }?;
        let (context, stream) = (self, owner.1);
        let capture = |contestant| Graph::capture(context, stream, || enqueue(contestant, stream));
        let graphs = (0..race.contestants).map(capture).collect::<Result<Vec<_>>>()?;
        let turn = |graph: &Graph| {
            // SAFETY: the caller keeps the memory until this call returns, after the wait below.
            let replay = || unsafe { graph.replay(stream) };
            if race.lead_in {
                replay()?;
            }
            let start = Event::record(context, stream)?;
            replay()?;
            Ok((start, Event::record(context, stream)?))
        };
        let turns = (0..race.rounds).flat_map(|_| &graphs).map(turn).collect::<Result<Vec<_>>>();
        context.synchronize(stream)?;
        let turns = turns?;
        let times_of =
            |first| turns.iter().skip(first).step_by(graphs.len()).map(|(start, end)| end.since(start)).collect();
        (0..graphs.len()).map(times_of).collect()
    }

    /// # Safety
    /// As for [`Harness::repeat`](tilehone_core::Harness::repeat).
    pub unsafe fn repeat(&'static self, turns: usize, step: &mut dyn FnMut(Replay) -> Result<()>) -> Result<()> {
        // SAFETY: the caller keeps the stream no longer than this call, which waits for all work on it.
        let owner = unsafe { CaptureStream::new(self) }?;
        let stream = owner.1;
        let graph = Graph::capture(self, stream, || step(Replay::Enqueue(stream)))?;
        for turn in 0..turns {
            step(Replay::Before(turn))?;
            self.synchronize(Stream::DEFAULT)?;
            // SAFETY: the caller keeps the memory until this call returns, and each replay is waited for.
            unsafe { graph.replay(stream) }?;
            self.synchronize(stream)?;
            step(Replay::After(turn))?;
        }
        Ok(())
    }
}

struct Graph {
    context: &'static Context,
    raw: sys::CUgraphExec,
}

impl Graph {
    /// Records what `enqueue` puts on `stream`.
    fn capture(context: &'static Context, stream: Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let _current = context.enter()?;
        let (mut graph, mut raw) = (ptr::null_mut(), ptr::null_mut());
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: whoever made the `Stream` vouched for it.
        unsafe { call!(cuStreamBeginCapture_v2(handle(stream), mode)) }?;
        let enqueued = enqueue();
        // SAFETY: the capture has begun, the pointers are valid, and the graph is not needed once instantiated.
        unsafe {
            let captured = enqueued.and(call!(cuStreamEndCapture(handle(stream), &mut graph)));
            let ready = captured.and_then(|()| call!(cuGraphInstantiateWithFlags(&mut raw, graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            ready.map(|()| Self { context, raw })
        }
    }

    /// # Safety
    /// The memory that the captured work uses must still be live, and outlive the work on `stream`.
    unsafe fn replay(&self, stream: Stream) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the graph is ours, and the caller vouches for its memory.
        unsafe { call!(cuGraphLaunch(self.raw, handle(stream))) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the graph is ours, and the driver lets a replay in flight finish.
        unsafe { sys::cuGraphExecDestroy(self.raw) };
    }
}

struct Event {
    context: &'static Context,
    raw: sys::CUevent,
}

impl Event {
    /// Marks the end of the work now on `stream`.
    fn record(context: &'static Context, stream: Stream) -> Result<Self> {
        let _current = context.enter()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is valid.
        unsafe { call!(cuEventCreate(&mut raw, 0)) }?;
        let event = Self { context, raw };
        // SAFETY: the event is live, and whoever made the `Stream` vouched for it.
        unsafe { call!(cuEventRecord(raw, handle(stream))) }.map(|()| event)
    }

    /// Microseconds since `start`. Both must have been reached.
    fn since(&self, start: &Self) -> Result<f64> {
        let _current = self.context.enter()?;
        let mut milliseconds = 0.0;
        // SAFETY: both events are live, and the pointer is valid.
        unsafe { call!(cuEventElapsedTime_v2(&mut milliseconds, start.raw, self.raw)) }?;
        Ok(f64::from(milliseconds) * 1e3)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _current = self.context.enter();
        // SAFETY: the event is ours.
        unsafe { sys::cuEventDestroy_v2(self.raw) };
    }
}
