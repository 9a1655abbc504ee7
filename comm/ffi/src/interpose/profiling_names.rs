//! NCCL gives each function a second name that begins with `p`, for profilers. JAX looks those up too.

macro_rules! aliases {
    ($($name:ident)*) => {$(
        const _: () = {
            #[unsafe(naked)]
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            extern "C" fn alias() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!("jmp {}", sym $name);
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!("b {}", sym $name);
            }
        };
    )*};
}
pub(crate) use aliases;
