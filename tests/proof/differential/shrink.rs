//! Makes a failing program as small and plain as it can be.

use super::program::{Action, Program, Request};

/// Applies one simplification after another for as long as `still_fails` says so.
pub fn shrink(mut program: Program, mut still_fails: impl FnMut(&Program) -> bool) -> Program {
    loop {
        let mut shrunk = false;
        for simplify in [fewer_steps, plainer_setting, plainer_step, fewer_requests, fewer_statements] {
            let mut index = 0;
            while let Some(candidate) = simplify(&program).into_iter().nth(index) {
                if still_fails(&candidate) {
                    (program, shrunk) = (candidate, true);
                } else {
                    index += 1;
                }
            }
        }
        if !shrunk {
            return program;
        }
    }
}

fn fewer_steps(program: &Program) -> Vec<Program> {
    let acting = (0..program.startups.len()).filter(|client| program.steps.iter().any(|step| step.client == *client));
    let clients = acting.map(|client| edited(program, |copy| copy.steps.retain(|step| step.client != client)));
    let steps = (0..program.steps.len()).rev().map(|at| edited(program, |copy| drop(copy.steps.remove(at))));
    clients.chain(steps).collect()
}

fn plainer_setting(program: &Program) -> Vec<Program> {
    let unusual = (0..program.startups.len()).filter(|client| program.startups[*client] != 0);
    let mut plainer: Vec<_> = unusual.map(|client| edited(program, |copy| copy.startups[client] = 0)).collect();
    plainer.extend((program.user != "app").then(|| edited(program, |copy| copy.user = "app")));
    plainer.extend((program.pool_size > 1).then(|| edited(program, |copy| copy.pool_size -= 1)));
    plainer
}

fn plainer_step(program: &Program) -> Vec<Program> {
    let mut plainer = Vec::new();
    for (at, step) in program.steps.iter().enumerate() {
        let is_unusual = matches!(step.action, Action::AskInTwo(_) | Action::AskAtOnce);
        plainer.extend(is_unusual.then(|| edited(program, |copy| copy.steps[at].action = Action::Ask)));
        plainer.extend(step.is_displaced.then(|| edited(program, |copy| copy.steps[at].is_displaced = false)));
        plainer.extend((step.bystanders > 0).then(|| edited(program, |copy| copy.steps[at].bystanders = 0)));
    }
    plainer
}

fn fewer_requests(program: &Program) -> Vec<Program> {
    let mut fewer = Vec::new();
    for (at, step) in program.steps.iter().enumerate() {
        let count = step.requests.len();
        // Parts of a parting could run an earlier statement, and so leave its outcome to a race.
        let is_parting = matches!(step.action, Action::Quit | Action::Vanish { .. });
        let lengths = if is_parting { vec![count] } else { vec![4, 3, 2, 1] };
        for length in lengths.into_iter().filter(|length| (1..=count).contains(length)) {
            let without = |first| edited(program, |copy| drop(copy.steps[at].requests.drain(first..first + length)));
            fewer.extend((0..=count - length).map(without));
        }
    }
    fewer
}

fn fewer_statements(program: &Program) -> Vec<Program> {
    let mut fewer = Vec::new();
    for (at, step) in program.steps.iter().enumerate() {
        for (place, request) in step.requests.iter().enumerate() {
            let statements = request.statements();
            for index in (0..statements.len()).filter(|_| statements.len() > 1) {
                let rest = [&statements[..index], &statements[index + 1..]].concat();
                fewer.push(edited(program, |copy| copy.steps[at].requests[place] = Request::Query(rest)));
            }
        }
    }
    fewer
}

fn edited(program: &Program, edit: impl FnOnce(&mut Program)) -> Program {
    let mut copy = program.clone();
    edit(&mut copy);
    copy
}
