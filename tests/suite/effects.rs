//! Collectives and random ops keep their order under every pass.

use depute::ir::{Compiled, NodeView, Options, Program, passes};
use depute::lower::{Declined, GraphView, PluginError, Settings, Tags, split_module};
use depute::{Backend, Partitioner, to_backend};
use depute_tests::{lower, reloaded};

/// `second` and `unused` could run before `first`, which waits for a delegate, if only data ordered them.
const PROGRAM: &str = r#"%x = input : f32[4]  %y = input : f32[4]
    %a = aten.sin.default(%x)
    %first = opaque "OP"("input" = %a) : f32[4]
    %second = opaque "OP"("input" = %y) : f32[4]
    %unused = opaque "OP"("input" = %y) : f32[4]
    %b = aten.add.Tensor(%first, %second)
    %c = aten.cos.default(%y)
    %last = opaque "OP"("input" = %first) : f32[4]
    %d = aten.cos.default(%second)
    return (%b, %c, %d, %last)"#;
const COLLECTIVE: &str = "_c10d_functional.all_reduce.default";
const IN_ORDER: [&str; 4] = ["first", "second", "unused", "last"];

fn program(op: &str) -> Program {
    PROGRAM.replace("OP", op).parse().unwrap()
}

/// The names of the opaque calls in the order in which they run, those in delegates and bodies included.
fn order(program: &Program) -> Vec<String> {
    let mut names = Vec::new();
    program.graph().walk(&mut |node| {
        names.extend(node.as_delegate().into_iter().flat_map(|own| &own.ops).map(|op| op.name.to_string()));
        names.push(node.name.to_string());
    });
    names.retain(|name| IN_ORDER.contains(&name.as_str()));
    names
}

/// Takes the nodes of these names, each connected set on its own.
struct Taking(Vec<&'static str>);

impl Backend for Taking {
    fn name(&self) -> &str {
        "any"
    }

    fn supports(&self, _: NodeView<'_>) -> Result<(), Declined> {
        Ok(())
    }

    fn compile(&self, _: &Program, _: &Options) -> Result<Compiled, PluginError> {
        Ok(Compiled::default())
    }
}

impl Partitioner for Taking {
    fn backend(&self) -> &dyn Backend {
        self
    }

    fn partition(&self, graph: GraphView<'_>, tags: &mut Tags) -> Result<(), PluginError> {
        graph.candidates().filter(|node| self.0.contains(&&*node.name)).for_each(|node| tags.claim(node.id()));
        Ok(())
    }

    fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.connected = true;
        settings
    }
}

#[test]
fn any_two_rounds_of_delegation_keep_the_order() {
    let names = ["a", "first", "second", "unused", "b", "c", "last", "d"];
    let subset = |bits: usize| Taking((0..8).filter(|at| bits >> at & 1 == 1).map(|at| names[at]).collect());
    for op in [COLLECTIVE, "aten.rand_like.default"] {
        for bits in 0..256 {
            let once = to_backend(&program(op), &subset(bits)).unwrap().program;
            let twice = to_backend(&reloaded(&once), &subset(bits * 37 % 256)).unwrap().program;
            assert_eq!(order(&twice), IN_ORDER, "{twice}");
            assert_eq!(order(&lower(&once, &["cpu"])), IN_ORDER, "{once}");
        }
    }
}

#[test]
fn a_split_that_would_reorder_them_is_refused() {
    let second_apart = |node: NodeView<'_>| usize::from(&*node.name == "second");
    let without_sum: Program = PROGRAM.replace("OP", COLLECTIVE).replace("%first, %second", "%a, %a").parse().unwrap();
    let later_half = |node: NodeView<'_>| if &*node.name == "d" { 2 } else { second_apart(node) };
    assert!(split_module(&without_sum, later_half).unwrap_err().to_string().contains("cycle"));
}

#[test]
fn an_unused_collective_stays_and_an_unused_draw_goes() {
    let cleaned = |op| order(&Program::new(passes::remove_dead_nodes(program(op).graph().clone())).unwrap());
    assert_eq!(cleaned(COLLECTIVE), IN_ORDER);
    assert_eq!(cleaned("aten.rand_like.default"), ["first", "second", "last"]);
}
