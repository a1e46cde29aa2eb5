//! PMI's account of which ranks share a node.

use std::iter;

/// The node of each rank. In `(vector,(0,2,3),(2,1,1))`, 2 nodes from node 0 take 3 ranks each, and
/// 1 node from node 2 takes 1. The pattern repeats until every rank has a place.
pub(super) fn nodes(text: &str, size: u32) -> Option<Vec<u32>> {
    let block = |text: &str| {
        let numbers: Option<Vec<u32>> = text.split(',').map(|n| n.parse().ok()).collect();
        let [first, nodes @ (1..), ranks @ (1..)] = numbers?[..] else { return None };
        let nodes = first..first.checked_add(nodes)?;
        Some(nodes.flat_map(move |node| iter::repeat_n(node, ranks as usize)))
    };
    let blocks = text.strip_prefix("(vector,(")?.strip_suffix("))")?.split("),(");
    let blocks: Vec<_> = blocks.map(block).collect::<Option<_>>()?;
    Some(blocks.into_iter().flatten().cycle().take(size as usize).collect())
}

#[cfg(test)]
mod tests {
    use super::nodes;

    #[test]
    fn blocks_are_laid_out_in_turn_and_repeat() {
        assert_eq!(nodes("(vector,(0,1,1))", 3).unwrap(), [0, 0, 0]);
        assert_eq!(nodes("(vector,(0,2,1))", 5).unwrap(), [0, 1, 0, 1, 0]);
        assert_eq!(nodes("(vector,(0,2,3),(2,1,1))", 8).unwrap(), [0, 0, 0, 1, 1, 1, 2, 0]);
        assert_eq!(nodes("(vector,(0,4000000000,4000000000))", 2).unwrap(), [0, 0]);
    }

    #[test]
    fn anything_else_says_nothing() {
        for text in ["", "(vector,())", "(vector,(0,0,1))", "(vector,(0,1))", "(vector,(0,1,x))"] {
            assert_eq!(nodes(text, 2), None, "{text}");
        }
        assert_eq!(nodes("(vector,(4294967295,2,1))", 2), None);
    }
}
