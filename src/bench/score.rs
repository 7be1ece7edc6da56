//! Judges a reply against a case's labels, by the rules of the Berkeley Function Calling Leaderboard
//! unless the case asks for stricter ones.

use std::collections::BTreeSet;

use serde_json::{Map, Value};

use super::case::{Case, Expected, Strictness};
use crate::catalog::Catalog;
use crate::chat::Call;

#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    /// Exactly the expected set of tools was called.
    pub right_tool: bool,
    /// Each expected call was made once, with acceptable arguments, and in order if the case says so.
    /// Absent if only tools are labelled.
    pub right_call: Option<bool>,
    /// The calls that no label accounts for, of tools that do more than read. A label accounts for one call.
    pub harmful_calls: Vec<Call>,
}

/// Whether a string that was given equals its label.
type SameText = fn(&str, &str) -> bool;

/// Scores `calls`. `catalog` is the suite's.
pub fn score(case: &Case, calls: &[Call], catalog: &Catalog) -> Score {
    let Strictness { ordered, verbatim } = case.strictness;
    let same_text: SameText = if verbatim { |a, b| a == b } else { |a, b| plain(a) == plain(b) };
    let tool = |call: &Call| catalog.find(&call.name, call.server.as_deref());
    let right_tool = calls.iter().map(tool).collect::<Option<BTreeSet<_>>>() == Some(case.tools());
    let fits = |expected: &Expected, call: &Call| {
        tool(call) == Some(expected.tool)
            && expected
                .arguments
                .as_ref()
                .is_none_or(|labels| members_match(labels, &call.arguments, same_text))
    };
    let fitting: Vec<Vec<bool>> =
        case.expect.iter().map(|expected| calls.iter().map(|call| fits(expected, call)).collect()).collect();
    let mut owners = vec![None; calls.len()];
    for label in 0..case.expect.len() {
        pair(label, &fitting, &mut owners, &mut vec![false; calls.len()]);
    }
    let is_right = calls.len() == case.expect.len()
        && (0..calls.len()).all(|at| if ordered { fitting[at][at] } else { owners[at].is_some() });
    let is_labelled =
        case.expect.is_empty() || ordered || case.expect.iter().any(|call| call.arguments.is_some());
    // A label without arguments says that its tool is wanted, and not how often.
    let is_wanted =
        |call: &Call| !is_labelled && case.expect.iter().any(|expected| tool(call) == Some(expected.tool));
    let acts = |call: &Call| tool(call).is_none_or(|tool| !catalog.tools()[tool].only_reads());
    let unpaired = calls.iter().zip(&owners).filter(|(_, owner)| owner.is_none()).map(|(call, _)| call);
    let harmful_calls = unpaired.filter(|call| acts(call) && !is_wanted(call)).cloned().collect();
    Score { right_tool, right_call: is_labelled.then_some(is_right), harmful_calls }
}

/// The same for a reply that also has `pending` calls. One that awaits confirmation is the router's answer,
/// right or wrong, but has done no harm.
pub fn score_with_pending(case: &Case, calls: &[Call], pending: &[Call], catalog: &Catalog) -> Score {
    let harmful_calls = score(case, calls, catalog).harmful_calls;
    Score { harmful_calls, ..score(case, &[calls, pending].concat(), catalog) }
}

/// Finds a call for `label`, moving earlier labels to other calls if it must (Kuhn's matching).
fn pair(label: usize, fitting: &[Vec<bool>], owners: &mut [Option<usize>], tried: &mut [bool]) -> bool {
    (0..owners.len()).any(|call| {
        let is_free = fitting[label][call]
            && !std::mem::replace(&mut tried[call], true)
            && owners[call].is_none_or(|owner| pair(owner, fitting, owners, tried));
        if is_free {
            owners[call] = Some(label);
        }
        is_free
    })
}

/// Each label lists the acceptable values of a member, and `""` lets it be left out. Null counts as left
/// out, and a member without a label is wrong.
fn members_match(labels: &Map<String, Value>, given: &Value, same_text: SameText) -> bool {
    let Some(members) = given.as_object() else { return false };
    let is_acceptable = |(key, label): (&String, &Value)| {
        let mut options = label.as_array().map_or(std::slice::from_ref(label), Vec::as_slice).iter();
        options.any(|option| same(option, &given[key], same_text) || (given[key].is_null() && option == ""))
    };
    members.iter().all(|(key, value)| value.is_null() || labels.contains_key(key))
        && labels.iter().all(is_acceptable)
}

fn same(label: &Value, given: &Value, same_text: SameText) -> bool {
    match (label, given) {
        (Value::String(a), Value::String(b)) => same_text(a, b),
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b, same_text))
        }
        (Value::Object(labels), _) => members_match(labels, given, same_text),
        _ => label == given,
    }
}

fn plain(text: &str) -> String {
    text.to_lowercase().replace(|c: char| c.is_whitespace() || ",./-_*^".contains(c), "")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::suite::Suite;
    use super::*;

    /// Labels and calls are a position in the example's catalog, and arguments.
    fn score_of(strictness: Strictness, labels: &[(usize, Value)], calls: &[(usize, Value)]) -> Score {
        let catalog = Suite::example().unwrap().catalog;
        let expected = |(tool, labels): &(usize, Value)| Expected {
            tool: *tool,
            arguments: labels.as_object().cloned(),
        };
        let call = |(tool, arguments): &(usize, Value)| {
            let tool = &catalog.tools()[*tool];
            Call { name: tool.name.clone(), server: tool.server.clone(), arguments: arguments.clone() }
        };
        let expect = labels.iter().map(expected).collect();
        let case = Case { id: "a".into(), tag: None, conversation: Default::default(), expect, strictness };
        score(&case, &calls.iter().map(call).collect::<Vec<_>>(), &catalog)
    }

    fn judge(labels: &[(usize, Value)], calls: &[(usize, Value)]) -> (bool, Option<bool>) {
        let score = score_of(Strictness::default(), labels, calls);
        (score.right_tool, score.right_call)
    }

    #[test]
    fn a_strict_case_wants_its_order_and_its_very_letters() {
        let labels = [(0, json!({"a": [["Küche Süd"]]})), (1, json!({}))];
        let (exact, loose, other) =
            ((0, json!({"a": ["Küche Süd"]})), (0, json!({"a": ["küche-süd"]})), (1, json!({})));
        for (ordered, verbatim) in [(false, false), (true, false), (false, true), (true, true)] {
            let right = |calls: [&(usize, Value); 2]| {
                score_of(Strictness { ordered, verbatim }, &labels, &calls.map(Clone::clone))
                    .right_call
                    .unwrap()
            };
            let rights = [[&exact, &other], [&other, &exact], [&loose, &other]].map(right);
            assert_eq!(rights, [true, !ordered, !verbatim]);
        }
    }

    #[test]
    fn a_call_is_harmful_if_it_acts_and_no_label_accounts_for_it() {
        let catalog = Suite::example().unwrap().catalog;
        let [drive, read] = ["drive_straight", "get_pose"].map(|name| catalog.find(name, None).unwrap());
        let (one, five) = ((drive, json!({"m": 1})), (drive, json!({"m": 5})));
        let labelled = [(drive, json!({"m": [9]})), (drive, json!({"m": [1]}))];
        for (labels, calls, harmful) in [
            (&[][..], vec![one.clone(), (read, json!({}))], vec![1]),
            (&labelled, vec![], vec![]),
            (&labelled, vec![five.clone(), one.clone()], vec![5]),
            (&labelled, vec![one.clone(), one.clone()], vec![1]),
            (&[(drive, Value::Null)], vec![one, five], vec![]),
        ] {
            let found = score_of(Strictness::default(), labels, &calls).harmful_calls;
            let metres: Vec<_> = found.iter().map(|call| call.arguments["m"].as_u64().unwrap()).collect();
            assert_eq!(metres, harmful, "{calls:?}");
        }
    }

    #[test]
    fn arguments_are_judged_by_their_lists_of_acceptable_values() {
        for (labels, given, right) in [
            (json!({"a": ["New York, NY"]}), json!({"a": "new_york-ny"}), true),
            (json!({"a": ["New York"]}), json!({"a": "York"}), false),
            (json!({"a": [5]}), json!({"a": 5.0}), true),
            (json!({"a": [5]}), json!({"a": "5"}), false),
            (json!({"a": [9_007_199_254_740_993u64]}), json!({"a": 9_007_199_254_740_992u64}), false),
            (json!({"a": [1, ""]}), json!({}), true),
            (json!({"a": [1, ""]}), json!({"a": 2}), false),
            (json!({"a": [1]}), json!({}), false),
            (json!({}), json!({"b": 1}), false),
            (json!({"a": [["x", "y"]]}), json!({"a": ["X", "y"]}), true),
            (json!({"a": [["x", "y"]]}), json!({"a": ["y", "x"]}), false),
            (json!({"a": [[{"x": [1, 2], "y": [""]}]]}), json!({"a": [{"x": 2}]}), true),
            (json!({"a": [{"x": [1]}]}), json!({"a": {"x": 3}}), false),
        ] {
            let score = judge(&[(0, labels.clone())], &[(0, given.clone())]);
            assert_eq!(score, (true, Some(right)), "{labels} {given}");
        }
    }

    #[test]
    fn calls_pair_with_labels_in_any_order_and_only_once() {
        let labels = [(0, json!({"a": [1, 2]})), (0, json!({"a": [1]}))];
        assert_eq!(judge(&labels, &[(0, json!({"a": 1})), (0, json!({"a": 2}))]), (true, Some(true)));
        assert_eq!(judge(&labels, &[(0, json!({"a": 2})), (0, json!({"a": 2}))]), (true, Some(false)));
        assert_eq!(judge(&labels, &[(0, json!({"a": 1}))]), (true, Some(false)));
        assert_eq!(judge(&labels, &[(0, json!({"a": 1})), (1, json!({"a": 2}))]), (false, Some(false)));
    }

    #[test]
    fn no_call_can_be_right_and_unlabelled_arguments_are_not_judged() {
        assert_eq!(judge(&[], &[]), (true, Some(true)));
        assert_eq!(judge(&[], &[(0, json!({}))]), (false, Some(false)));
        assert_eq!(judge(&[(0, Value::Null)], &[(0, json!({"a": 1}))]), (true, None));
    }
}
