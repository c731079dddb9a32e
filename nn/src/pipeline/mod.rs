//! Takes the micro-batches of a step through the pipeline stages, by the [`Schedule`].
//!
//! Where activations travel within a block, the two passes of a tick take turns: each runs until it must wait for other
//! ranks, and the other computes meanwhile. They are two *lanes* on one thread and one stream, so layers stay straight-line
//! code, and every rank interleaves them alike.

mod schedule;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;

use fp8_host::{COLLECTIVE_MULTIPROCESSORS, Pending, Ranks, Result, Tensor, with_coroutine};
pub use schedule::{Direction, Schedule, Task};

use self::Direction::{Backward, Forward};
use crate::context::{Context, MicroBatch};
use crate::layers::{Activations, Decoder, Targets};
use crate::params::Parameter;

/// Some micro-batches on their way through a decoder.
pub struct Pipeline<'a> {
    decoder: &'a Decoder,
    batches: &'a [(MicroBatch, Targets)],
    ranks: Ranks,
    /// The blocks of each stage.
    stages: Vec<Range<usize>>,
    schedule: Schedule,
    /// What each forward pass has left for its backward pass. The last stage also leaves its result.
    kept: RefCell<HashMap<Task, (Activations<'a>, Option<Tensor>)>>,
}

/// The exchanges of one direction with the neighbouring ranks.
#[derive(Default)]
struct Link {
    pending: Vec<Pending>,
    /// What the next pass takes.
    arriving: Option<Tensor>,
}

/// Why the forward lane has stopped.
#[derive(PartialEq)]
enum Pause {
    Waiting,
    EndOfTick,
}

impl<'a> Pipeline<'a> {
    pub fn new(ctx: &Context, decoder: &'a Decoder, batches: &'a [(MicroBatch, Targets)]) -> Self {
        let (ranks, stages) = (ctx.mesh().pipeline.clone(), ctx.mesh().stages(decoder.layers()));
        let schedule = Schedule { ranks: ranks.count(), stages: stages.len(), micro_batches: batches.len() };
        Self { decoder, batches, ranks, stages, schedule, kept: RefCell::default() }
    }

    /// Writes each token's loss.
    pub fn score(&self, ctx: &mut Context) -> Result<()> {
        let mut link = Link::default();
        for tick in 0..self.schedule.ticks(Forward) {
            let next = match self.task(Forward, tick) {
                Some(task) if self.is_last(task) => self.decoder.head_unit(),
                _ => self.next_unit(&[Forward], tick, Forward),
            };
            self.forward(ctx, &mut link, tick, next)?;
            for (task, (_, result)) in self.kept.take() {
                result.map_or(Ok(()), |y| self.decoder.score(ctx, &y, &self.batches[task.micro_batch].1))?;
            }
        }
        link.wait().map(drop)
    }

    /// The same, and adds the gradient of `scale` times their sum to the step's gradients, which are then complete.
    pub fn train(&self, ctx: &mut Context, scale: &Tensor) -> Result<()> {
        let (mesh, stream) = (ctx.mesh(), ctx.exec.stream());
        if !mesh.overlaps_micro_batches() {
            return self.one_pass_at_a_time(ctx, scale);
        }
        // The small ops between the hops of tokens could otherwise start only as kernels end. With one hop, it is faster
        // to let a collective take its multiprocessors from the next kernel, whose blocks draw their work from a counter.
        stream.leave_room(if mesh.expert_hops.len() > 1 { COLLECTIVE_MULTIPROCESSORS } else { 0 })?;
        self.taking_turns(ctx, scale).and(stream.leave_room(0))
    }

    /// The backward pass of a tick comes first, and so frees the memory that its forward pass takes.
    fn one_pass_at_a_time(&self, ctx: &mut Context, scale: &Tensor) -> Result<()> {
        let (mut up, mut down, order) = (Link::default(), Link::default(), [Backward, Forward]);
        ctx.params.lend_gradients(self.batches.len())?;
        for tick in 0..self.schedule.ticks(Backward) {
            let gradient = self.backward(ctx, &mut down, tick, scale, self.next_unit(&order, tick, Backward))?;
            self.exchange(ctx, &mut down, Backward, tick, gradient)?;
            self.forward(ctx, &mut up, tick, self.next_unit(&order, tick, Forward))?;
        }
        up.wait().and(down.wait())?;
        ctx.params.finish()
    }

    fn taking_turns(&self, ctx: &Context, scale: &Tensor) -> Result<()> {
        let ticks = 0..self.schedule.ticks(Backward);
        let forward_lane = |pause: &dyn Fn(Pause)| {
            let switch = || {
                pause(Pause::Waiting);
                Ok(())
            };
            let (mut ctx, mut link) = (ctx.lane(&switch), Link::default());
            for tick in ticks.clone() {
                self.forward(&mut ctx, &mut link, tick, self.next_unit(&[Forward], tick, Forward))?;
                pause(Pause::EndOfTick);
            }
            link.wait()?;
            ctx.params.finish()
        };
        with_coroutine(forward_lane, |resume| {
            // With whether the forward lane is within a tick.
            let other = RefCell::new((resume, false));
            let switch = || {
                let (resume, is_within_tick) = &mut *other.borrow_mut();
                *is_within_tick = *is_within_tick && resume()? == Some(Pause::Waiting);
                Ok(())
            };
            let (mut ctx, mut link) = (ctx.lane(&switch), Link::default());
            for tick in ticks.clone() {
                other.borrow_mut().1 = true;
                switch()?;
                let gradient =
                    self.backward(&mut ctx, &mut link, tick, scale, self.next_unit(&[Backward], tick, Backward))?;
                // The forward lane makes its exchange first, on every rank.
                while other.borrow().1 {
                    switch()?;
                }
                self.exchange(&ctx, &mut link, Backward, tick, gradient)?;
            }
            other.borrow_mut().0()?;
            link.wait()?;
            ctx.params.finish()
        })
    }

    /// Runs this rank's forward pass of a tick, if it has one, and makes that tick's exchange.
    fn forward(&self, ctx: &mut Context, link: &mut Link, tick: usize, next: &[Parameter]) -> Result<()> {
        let mut leaving = None;
        if let Some(task) = self.task(Forward, tick) {
            let (batch, blocks) = (&self.batches[task.micro_batch].0, self.stages[task.stage].clone());
            let (y, activations) = self.decoder.forward(ctx, batch, blocks, link.wait()?, next)?;
            let for_the_head;
            (for_the_head, leaving) = if self.is_last(task) { (Some(y), None) } else { (None, Some(y)) };
            self.kept.borrow_mut().insert(task, (activations, for_the_head));
        }
        self.exchange(ctx, link, Forward, tick, leaving)
    }

    /// Runs its backward pass, if it has one. Gives the gradient that the stage before needs.
    fn backward(
        &self,
        ctx: &mut Context,
        link: &mut Link,
        tick: usize,
        scale: &Tensor,
        next: &[Parameter],
    ) -> Result<Option<Tensor>> {
        let Some(task) = self.task(Backward, tick) else { return Ok(None) };
        let (activations, result) = self.kept.borrow_mut().remove(&task).expect("its forward pass has run");
        let gradient = match (result, link.wait()?) {
            (Some(y), _) => {
                self.decoder.loss(ctx, (y, &activations), &self.batches[task.micro_batch].1, scale, next)?
            }
            (None, arrived) => {
                self.decoder.gradient(ctx, &activations, &arrived.expect("the next stage has sent it"))?
            }
        };
        self.decoder.backward(ctx, activations, gradient, next)
    }

    /// Starts to send what is `leaving` after a tick, and to receive what the next tick's pass in this direction takes.
    fn exchange(
        &self,
        ctx: &Context,
        link: &mut Link,
        direction: Direction,
        tick: usize,
        leaving: Option<Tensor>,
    ) -> Result<()> {
        let (own, count) = (self.ranks.rank(), self.ranks.count());
        if count == 1 {
            return Ok(());
        }
        let (above, below) = ((own + 1) % count, (own + count - 1) % count);
        let (to, from, start) =
            if direction == Forward { (above, below, 0) } else { (below, above, self.stages.len() - 1) };
        let fed = self.task(direction, tick + 1).filter(|task| task.stage != start);
        let shape = |task: Task| [self.batches[task.micro_batch].0.tokens.elements(), self.decoder.width()];
        link.arriving = fed.map(|task| ctx.exec.activation(&shape(task))).transpose()?;

        ctx.exec.queue_transfers()?;
        let mut side = ctx.exec.stream().fork("pipeline")?;
        side.send_receive(
            &self.ranks,
            leaving.as_ref().map(|tensor| (tensor, to)),
            link.arriving.as_ref().map(|tensor| (tensor, from)),
        )?;
        link.pending.push(side.finish()?);
        Ok(())
    }

    fn task(&self, direction: Direction, tick: usize) -> Option<Task> {
        self.schedule.task(direction, self.ranks.rank(), tick)
    }

    fn is_last(&self, task: Task) -> bool {
        task.stage == self.stages.len() - 1
    }

    /// The FSDP unit that a lane comes to after its pass of this tick in direction `after`, if it runs the passes of each
    /// tick in this `order`.
    fn next_unit(&self, order: &[Direction], tick: usize, after: Direction) -> &'a [Parameter] {
        let passes = (tick..self.schedule.ticks(Backward))
            .flat_map(|tick| order.iter().map(move |&direction| (direction, tick)));
        let mut later = passes.skip_while(|&(direction, _)| direction != after).skip(1);
        match later.find_map(|(direction, tick)| Some((direction, self.task(direction, tick)?))) {
            Some((Forward, task)) => self.decoder.first_unit(&self.stages[task.stage], task.stage == 0),
            Some((Backward, task)) => self.decoder.last_unit(&self.stages[task.stage], self.is_last(task)),
            None => &[],
        }
    }
}

impl Link {
    /// Later work finds its exchanges done. Gives what has arrived.
    fn wait(&mut self) -> Result<Option<Tensor>> {
        self.pending.drain(..).try_for_each(Pending::wait).map(|()| self.arriving.take())
    }
}
