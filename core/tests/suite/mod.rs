//! The tests that every transport must pass, alone and under a worker.
//!
//! Implement [`Fixture`], and name the groups that apply. The module is `suite`, at the crate's root.
//!
//! ```ignore
//! #[path = "../../core/tests/suite/mod.rs"]
//! mod suite;
//!
//! suite::tests!(Sockets: frames, peers, messages);
//! ```
//!
//! | group      | needs                  | checks                                        |
//! |------------|------------------------|-----------------------------------------------|
//! | `frames`   |                        | the `Transport` contract on one link          |
//! | `fetches`  | `expose` and `get`     | its part about exposed buffers                |
//! | `messages` |                        | tagged and active messages, and credits       |
//! | `data`     |                        | streams, datatypes, channels and interrupts   |
//! | `memory`   |                        | one-sided operations, by every path           |
//! | `peers`    | links to other workers | connecting, closing and dying, on both levels |
//! | `chaos`    | links to other workers | all of that at once, from seeds               |

#![allow(dead_code, reason = "each test binary uses a different part")]
#![allow(clippy::duplicate_mod, reason = "the suite stands alone, in any crate")]

pub(crate) mod active;
pub(crate) mod atomics;
pub(crate) mod bench;
#[path = "../common/buffer.rs"]
pub(crate) mod buffer;
pub(crate) mod chaos;
pub(crate) mod credits;
pub(crate) mod datatypes;
pub(crate) mod failures;
pub(crate) mod fetches;
pub(crate) mod frames;
#[path = "../common/heap.rs"]
pub(crate) mod heap;
pub(crate) mod interrupts;
pub(crate) mod links;
pub(crate) mod order;
pub(crate) mod puts;
pub(crate) mod rig;
#[path = "../common/seeds.rs"]
mod seeds;
pub(crate) mod streams;
pub(crate) mod tags;
pub(crate) mod target;
mod time;

use std::borrow::Borrow;
use std::fmt::Debug;
use std::ptr::NonNull;

use bellwire_core::transport::{Key, Transport};

/// A network in which transports can be made. Each test has its own, on one thread, and drops it
/// after the transports.
pub(crate) trait Fixture: Sized {
    type Transport: Transport<ConnectError: Debug>;
    type Address: Borrow<<Self::Transport as Transport>::Address>;

    /// Whether anything happens outside the test's thread, as in a socket. If not, time is virtual.
    const IS_REAL_TIME: bool;
    /// Whether a transport can reach only itself. One then plays both sides of each test.
    const IS_LOOPBACK: bool = false;
    /// The longest message, from 256 KiB to 3 MiB.
    const LONG_BYTES: usize = (5 << 19) + 1;
    /// How many messages make a flood, at least 2,000.
    const MANY: usize = 10_000;
    /// Whether memory can be [registered](Self::register), and whether the device runs atomics.
    const HAS_DEVICE: bool = false;
    const HAS_DEVICE_ATOMICS: bool = false;

    fn new() -> Self;

    /// A transport with no links, and the address at which the others reach it.
    fn transport(&mut self) -> (Self::Transport, Self::Address);

    /// Runs whatever lies between the transports, such as a model NIC. Returns whether it did work.
    fn drive(&mut self) -> bool {
        false
    }

    /// Lets peers reach `bytes` through the transport's device.
    ///
    /// # Safety
    ///
    /// They outlast the fixture.
    unsafe fn register(&mut self, _transport: &Self::Transport, _bytes: NonNull<[u8]>) -> Key {
        unreachable!("the fixture has no device")
    }

    fn deregister(&mut self, _transport: &Self::Transport, _key: Key) {}

    /// Whether the signal of an armed transport has fired. This may clear it, as a sleeper would.
    fn is_signalled(&mut self, address: &Self::Address, transport: &Self::Transport) -> bool;
}

/// Makes a `#[test]` of each test in the named groups, with any attributes before the fixture.
macro_rules! tests {
    ($(#[$attribute:meta])* $fixture:ty: $($group:ident),+ $(,)?) => {
        $crate::suite::tests!(@groups ($(#[$attribute])* $fixture): $($group),+);
    };
    (@groups $fixture:tt: $($group:ident),+) => {
        $($crate::suite::tests!(@$group $fixture);)+
    };
    (@frames $fixture:tt) => {
        $crate::suite::tests!(@each $fixture, frames:
            connecting_again_gives_the_same_link,
            a_link_is_full_until_it_opens,
            every_size_arrives_in_order,
            every_bit_of_a_header_arrives,
            two_pieces_arrive_as_one,
            room_follows_full,
            a_payload_lasts_until_the_next_poll,
            arming_fails_while_there_is_work,
            sleepers_wake_for_frames_and_for_room,
            a_closed_link_is_released,
            link_numbers_are_used_again,
        );
    };
    (@fetches $fixture:tt) => {
        $crate::suite::tests!(@each $fixture, fetches:
            a_get_fills_its_buffer_and_no_more,
            each_get_reports_its_own_token,
            room_is_real_while_a_fetch_is_served,
            a_wrong_key_fetches_nothing,
            a_withdrawn_key_ends_its_get,
            gets_end_before_the_release,
            a_buffer_taken_back_never_passes_for_fetched,
            long_messages_are_fetched,
        );
    };
    (@messages $fixture:tt) => {
        $crate::suite::tests!(@each $fixture, tags:
            every_size_meets_a_posted_receive,
            every_size_waits_for_its_receive,
            a_receive_takes_over_a_message_half_way,
            masks_pick_messages,
            a_message_meets_the_oldest_receive,
            short_messages_do_not_overtake_long_ones,
            only_long_messages_wait_at_the_sender,
            a_synchronous_send_waits_for_its_match,
            a_short_buffer_gets_the_start_and_the_real_length,
            a_probe_leaves_the_message,
            a_claim_sets_the_message_aside,
            a_discarded_message_frees_its_sender,
            a_cancelled_receive_is_never_written,
            a_matched_receive_cannot_be_cancelled,
            only_a_queued_send_can_be_cancelled,
            watched_requests_are_reported_once,
            sleeping_workers_finish_every_size,
        );
        $crate::suite::tests!(@each $fixture, active:
            every_size_arrives_with_its_header,
            messages_that_nobody_takes_queue_in_order,
            a_kept_message_outlasts_later_traffic,
            a_long_payload_waits_at_the_sender,
            a_short_payload_can_be_offered_and_declined,
            a_dropped_message_frees_its_sender,
            the_envelope_is_the_way_back,
            a_long_header_is_refused,
        );
        $crate::suite::tests!(@each $fixture, credits:
            a_flood_is_held_back_and_arrives_in_order,
            the_wanted_message_may_be_the_last,
            both_sides_may_send_before_either_receives,
            steady_traffic_takes_no_more_memory,
        );
        $crate::suite::tests!(@each $fixture, failures:
            closing_ends_every_operation,
            running_out_of_memory_is_an_error,
        );
    };
    (@data $fixture:tt) => {
        $crate::suite::tests!(@each $fixture, streams:
            bytes_arrive_in_order_whatever_the_pieces,
            a_partial_receive_takes_what_is_there,
            a_receive_of_items_does_not_stop_inside_one,
            numbered_streams_keep_to_themselves,
            a_cancelled_receive_counts_its_bytes,
            readiness_is_reported_once_for_new_bytes,
            a_slow_reader_holds_the_writer_back,
            bytes_outlast_their_endpoint,
            an_interrupted_write_counts_its_bytes,
            channels_and_streams_keep_to_themselves,
        );
        $crate::suite::tests!(@each $fixture, datatypes:
            unlike_layouts_meet_in_every_protocol,
            every_size_can_be_packed_and_unpacked,
            a_failing_pack_withdraws_its_message,
            a_failing_unpack_fails_only_its_receive,
            one_sided_operations_report_a_failing_datatype,
        );
        $crate::suite::tests!(@each $fixture, interrupts:
            what_is_still_queued_is_never_seen,
            a_send_can_be_cut_at_every_stage,
            a_receive_can_be_cut_at_every_stage,
            one_sided_operations_can_be_cut_at_every_stage,
            a_deadline_wakes_a_sleeper_and_is_never_early,
            a_custom_request_ends_once_and_a_detached_one_unseen,
            a_posted_probe_leaves_the_message,
        );
    };
    (@memory $fixture:tt) => {
        $crate::suite::tests!(@each $fixture, puts:
            every_size_is_put_and_got,
            many_may_be_under_way,
            bounds_and_rights_are_checked_on_both_sides,
            a_stale_key_changes_nothing,
            a_region_may_be_revoked_in_the_middle_of_a_get,
            closing_ends_every_operation,
        );
        $crate::suite::tests!(@each $fixture, atomics:
            every_atomic_has_its_sequential_result,
            fetches_under_way_together_each_see_their_own_value,
        );
        $crate::suite::tests!(@each $fixture, order:
            a_signal_follows_its_data,
            events_are_held_to_their_credit,
            a_flush_waits_for_the_owner,
            flush_all_keeps_an_error_until_it_is_reported,
            a_message_does_not_pass_a_fence,
            a_fence_orders_every_pair_of_paths,
        );
    };
    (@peers $fixture:tt) => {
        $crate::suite::tests!(@each $fixture, links:
            the_side_that_accepted_finds_the_same_link,
            both_sides_may_connect_at_once,
            frames_arrive_without_their_sender,
            the_peer_gets_every_frame_and_then_the_close,
            both_sides_may_close_at_once,
            a_dropped_transport_fails_its_links,
            a_dropped_transport_cannot_be_reached,
            a_full_link_holds_up_no_other,
            many_peers_keep_their_own_order,
            a_sleeper_wakes_for_a_new_link_and_for_its_end,
        );
        $crate::suite::tests!(@each $fixture, flow = credits:
            a_flood_holds_up_no_other_peer,
            a_sender_may_fall_silent_once_its_sends_have_ended,
        );
        $crate::suite::tests!(@each $fixture, owners = order:
            a_sleeping_owner_is_not_needed_off_the_frames,
            flush_all_waits_for_every_peer,
        );
        $crate::suite::tests!(@each $fixture, endpoints = failures:
            a_filter_can_insist_on_a_sender,
            closing_on_a_stopped_peer_ends_every_operation,
            whole_messages_outlast_their_sender,
            a_death_ends_that_peers_operations_and_no_others,
            a_transfer_cut_at_any_point_ends_on_both_sides,
            handles_go_stale_when_a_peer_comes_back,
        );
    };
    (@chaos $fixture:tt) => {
        $crate::suite::tests!(@each $fixture, chaos: what_is_sent_arrives_in_order,);
    };
    (@each $fixture:tt, $file:ident: $($test:ident,)+) => {
        $crate::suite::tests!(@each $fixture, $file = $file: $($test,)+);
    };
    (@each $fixture:tt, $module:ident = $file:ident: $($test:ident,)+) => {
        mod $module {
            use super::*;
            $($crate::suite::tests!(@one $fixture, $file, $test);)+
        }
    };
    (@one ($(#[$attribute:meta])* $fixture:ty), $file:ident, $test:ident) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            $crate::suite::$file::$test::<$fixture>();
        }
    };
}

pub(crate) use tests;
