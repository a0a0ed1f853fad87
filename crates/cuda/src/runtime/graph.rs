//! Captured graphs, and the events that time them.
#![allow(unsafe_code)]

use std::ptr;

use cudarc::driver::sys;
use tilehone_core::{Result, Stream};

use super::Context;
use super::context::{call, handle};

pub struct Graph {
    context: &'static Context,
    raw: sys::CUgraphExec,
}

impl Graph {
    /// Records what `enqueue` puts on `stream`.
    pub fn capture(context: &'static Context, stream: Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<Self> {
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
    pub unsafe fn replay(&self, stream: Stream) -> Result<()> {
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

pub struct Event {
    context: &'static Context,
    raw: sys::CUevent,
}

impl Event {
    /// Marks the end of the work now on `stream`.
    pub fn record(context: &'static Context, stream: Stream) -> Result<Self> {
        let _current = context.enter()?;
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is valid.
        unsafe { call!(cuEventCreate(&mut raw, 0)) }?;
        let event = Self { context, raw };
        // SAFETY: the event is live, and whoever made the `Stream` vouched for it.
        unsafe { call!(cuEventRecord(raw, handle(stream))) }.map(|()| event)
    }

    /// Microseconds since `start`. Both must have been reached.
    pub fn since(&self, start: &Self) -> Result<f64> {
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
