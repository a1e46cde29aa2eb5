SECTIONS {
    . = 0x40080000;
    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }
    . = ALIGN(64K);
    .data : { *(.data .data.*) }
    .bss : { *(.bss .bss.*) }
}
